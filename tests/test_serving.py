"""A real server, a real model and the real SDK."""

import asyncio
import io
import json
import math

import openai
import pytest

from tests.support.site import HELLO, eventually

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
async def team(smol):
    return await smol.tenant()


def text(answer):
    return [choice["message"]["content"] for choice in answer["choices"]]


async def test_a_reply_is_the_same_streamed_or_not_and_is_charged_exactly(team):
    create = team.sdk.chat.completions.create
    whole = await create(model="chat", messages=FRANCE, temperature=0)
    stream = await create(
        model="chat", messages=FRANCE, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert "Paris" in whole.choices[0].message.content and whole.choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert await team.quota() == (whole.usage.completion_tokens + last.usage.completion_tokens, 0)


async def test_the_catalogue_comes_from_the_models_files(team):
    model, _ = (await team.ok("GET", "/v1/models"))["data"]
    facts = [model[name] for name in ("id", "architecture", "parameters", "context_tokens", "license")]
    assert facts == ["chat", "llama", 134_515_008, 8192, "apache-2.0"]


async def test_sampling_defaults_are_openais(team):
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    default, explicit = [text(await team.chat(seed=1, n=2, max_tokens=12, **fields)) for fields in ({}, neutral)]
    assert default == explicit


async def test_a_seed_fixes_each_choice_whatever_runs_beside_it(team):
    alone = text(await team.chat(seed=1, n=2, max_tokens=12, temperature=1.5))
    again, other, *_ = await asyncio.gather(
        *(team.chat(seed=seed, n=2, max_tokens=12, temperature=1.5) for seed in (1, 2)),
        *(team.chat("word " * count, max_tokens=5) for count in (3, 300)),
    )
    assert text(again) == alone != text(other) and alone[0] != alone[1]


async def test_completions_take_several_prompts_stops_and_echo(team):
    result = await team.sdk.completions.create(
        model="chat", prompt=["1, 2, 3,", "a, b, c,"], n=2, temperature=0, stop=[", 6", ", f"], echo=True
    )
    expected = [(text, "stop") for text in ("1, 2, 3, 4, 5", "a, b, c, d, e") for _ in range(2)]
    assert [(choice.text, choice.finish_reason) for choice in result.choices] == expected


async def test_characters_of_several_tokens_stream_whole(team):
    stream = await team.sdk.completions.create(model="chat", prompt="🦉" * 8, temperature=0, max_tokens=14, stream=True)
    streamed = "".join([chunk.choices[0].text async for chunk in stream])
    assert streamed.startswith("🦉🦉") and "\ufffd" not in streamed


async def test_logprobs_in_both_forms(team):
    (choice,) = (await team.chat(temperature=0, max_tokens=5, logprobs=True, top_logprobs=3))["choices"]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"]
    for entry in entries:
        assert len(entry["top_logprobs"]) == 3 and entry["top_logprobs"][0]["logprob"] == entry["logprob"]
        assert 0 < sum(math.exp(other["logprob"]) for other in entry["top_logprobs"]) <= 1.0001
    result = await team.sdk.completions.create(model="chat", prompt="1, 2, 3", temperature=0, max_tokens=3, logprobs=2)
    scores = result.choices[0].logprobs
    assert (scores.tokens, scores.text_offset, len(scores.top_logprobs[0])) == ([",", " ", "4"], [0, 1, 2], 2)


async def test_bias_and_ignore_eos(team):
    assert (await team.chat(logit_bias={"2": 100}))["usage"]["completion_tokens"] == 1
    assert (await team.chat(logit_bias={"2": 100}, ignore_eos=True, max_tokens=4))["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("stream", [False, True])
async def test_one_token_over_the_context_is_refused_with_both_counts(team, stream):
    with pytest.raises(openai.BadRequestError, match=r"8192 tokens.* 8193: 8000 in the prompt and 193") as refusal:
        await team.sdk.completions.create(model="chat", prompt=[5] * 8000, max_tokens=193, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    assert (await team.chat("a " * 400_000, stream=stream)).code == (400, "context_length_exceeded")
    assert await team.quota() == (0, 0)


async def test_a_prompt_that_cannot_fit_is_not_even_rendered(team):
    turn = {"role": "user", "content": [{"type": "unreadable", "text": "<|im_end|>" * 200_000}]}
    body = io.BytesIO(json.dumps({"model": "chat", "messages": [turn]}).encode())
    assert (await team.call("POST", "/v1/chat/completions", data=body)).code == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "string"}}}}},
        {"reasoning_effort": "high"},
        {"logit_bias": {"49152": 1}},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"chat_template_kwargs": {"messages": HELLO}},
    ],
)
async def test_what_the_engine_cannot_honour_is_refused_by_name(team, fields):
    answer = await team.chat(**fields)
    assert (answer.status, answer["error"]["param"]) == (400, next(iter(fields)))


async def test_a_prefix_is_reused_within_a_tenant_only(smol, team):
    answers = [
        await user.chat("word " * 200, temperature=0, max_tokens=5) for user in (team, team, await smol.tenant())
    ]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 192, 0]
    assert text(answers[0]) == text(answers[1])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_stops_the_generation(smol, team, stream):
    worker = max(smol.workers(), key=lambda process: process.cpu_times().user)
    idle_s = worker.cpu_times().user
    call = asyncio.create_task(team.chat(max_tokens=8000, ignore_eos=True, stream=stream))
    await eventually(lambda: worker.cpu_times().user > idle_s + 1.5)
    call.cancel()
    assert 0 < await team.settled() == await smol.ledger(team.name) < 8000

    async def rests():
        before = worker.cpu_times().user
        await asyncio.sleep(0.3)
        return worker.cpu_times().user == before

    await eventually(rests)
    assert worker.cpu_times().user < idle_s + 15
