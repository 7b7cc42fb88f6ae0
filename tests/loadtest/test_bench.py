import json
from dataclasses import replace

import pytest
from aiohttp import web

from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.core.replies import Usage
from submeter.loadtest import sweep, workloads
from submeter.loadtest.client import Client, Target, Timing
from submeter.loadtest.dataset import read_conversations
from tests.support.site import ADMIN, submeter
from tests.support.upstream import DROP, delta, refuses, usage

QUICK = ["--concurrency", "2,1", "--seconds", 0, "--output-tokens", 4]


def counting(*refused):
    """A word is two tokens, and the chat template twenty."""

    def script(body):
        if any(field in body for field in refused):
            return refuses(400, "Bad request.")
        prompt = body.get("prompt") or body["messages"][0]["content"]
        tokens = len(prompt) if isinstance(prompt, list) else 20 + 2 * len(prompt.split())
        count = body.get("max_tokens") or body["max_completion_tokens"]
        return [delta(role="assistant"), *[delta(" w")] * count, delta(finish="length"), usage(tokens, count), "[DONE]"]

    return script


@pytest.fixture
async def client(upstream):
    upstream.script = counting()
    async with Client.open(Target(upstream.url, "its-name")) as opened:
        yield opened


@pytest.mark.parametrize(
    "refused",
    [[], ["prompt"], ["ignore_eos"], ["prompt", "max_tokens"], ["stream_options"], ["messages", "ignore_eos"]],
)
async def test_any_server_gets_distinct_prompts_of_the_size_asked_for(upstream, client, refused):
    upstream.script = counting(*refused)
    timings = await sweep.run(await workloads.of_size(client, 2048, 5), 4, requests=12)
    assert [timing.usage for timing in timings] == [Usage(2048, 5)] * 12
    assert len({str(body.get("prompt") or body["messages"])[:42] for body in upstream.bodies[-12:]}) == 12
    assert {headers["X-cb-cache"] for headers in upstream.headers} == {"none"}


async def test_one_prompt_in_a_dataset_still_gives_distinct_requests(upstream, client):
    await sweep.run(await workloads.of_dataset(client, read_conversations([{"Prompt": "Hello"}]), 3), 2, requests=5)
    texts = [body["messages"][0]["content"] for body in upstream.bodies]
    assert len(set(texts)) == len(texts) and all(text.endswith("] Hello") for text in texts)
    assert not any("ignore_eos" in body for body in upstream.bodies)


def test_a_dataset_may_hold_conversations_or_name_its_column():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    assert read_conversations([{"messages": json.dumps(turns)}, {"messages": " "}]) == [turns[:1]]
    assert read_conversations([{"text": "No", "Ask": "Hi"}], "ask") == [turns[:1]]
    for rows, says in ([], "no prompts"), ([{"a": "b"}], "--column"), ([{"messages": "[1]"}], "Row 1"):
        with pytest.raises(InvalidRequest, match=says):
            read_conversations(rows)


async def test_a_plain_answer_is_counted_and_has_no_time_per_token(upstream, client):
    upstream.script = lambda _: web.json_response(usage(9, 5) | {"choices": [{"message": {"content": "Hi"}}]})
    timing = await client.send({"messages": []})
    assert (timing.tokens, timing.per_token_s) == (14, None)


@pytest.mark.parametrize(
    ("events", "says"),
    [([delta("a"), "[DONE]"], "no token usage"), ([{"error": "Out of memory"}], "server failed"), ([DROP], "failed")],
)
async def test_a_broken_reply_stops_the_test(upstream, client, events, says):
    send = await workloads.of_size(client, 50, 2)
    upstream.script = lambda _: events
    with pytest.raises(SubmeterError, match=says):
        await sweep.run(send, 3, requests=100)


def test_rates_and_times_follow_from_the_timings():
    level = sweep.Level.of([Timing(Usage(90, 11), 0, 1, 2), Timing(Usage(110, 21), 1, 2, 3)], 2, replicas=2)
    assert (level.input_tokens_per_s, level.output_tokens_per_s, level.chunk_tokens_per_s) == (50, 8, 29)
    assert (level.first_token_p50_s, level.per_token_p50_s) == pytest.approx((1.5, 0.075))
    rates = {1: 100, 2: 300, 4: 460, 8: 500, 16: 480}
    levels = [replace(level, concurrency=count, total_tokens_per_s=rate) for count, rate in rates.items()]
    assert sweep.balanced(levels).concurrency == 4
    assert sweep.band(980, 0, 1961) == {"min": 0, "max": 2940}


@pytest.mark.parametrize(("saturates_at", "tried"), [(1, [1, 2, 4]), (4, [1, 2, 4, 8, 16])])
async def test_the_ladder_ends_two_steps_past_saturation(client, saturates_at, tried):
    answers = (
        Timing(Usage(9, 1), 0, 1, max(1, at_once / saturates_at)) for at_once in tried for _ in range(2 * at_once)
    )

    async def send():
        return next(answers)

    assert [level.concurrency async for level in sweep.sweep(client, send, [], 0)] == tried


async def test_the_command_tests_another_server_without_sending_it_our_key(upstream, tmp_path):
    upstream.script = counting("prompt")
    status, printed = await submeter(
        *["bench", "its-name", "--base-url", upstream.url, *QUICK, "--plot", tmp_path / "p.png", "--json"],
        *["--replicas", 2, "--peak-load", 1],
        SUBMETER_KEY=ADMIN,
    )
    result = json.loads(printed[printed.index("{") :])
    level = next(level for level in result["levels"] if level["concurrency"] == result["concurrency"])
    assert status == 0 and result["throughput"] == {"min": 0, "max": int(level["total_tokens_per_s"] / 2)}
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert not any("Authorization" in headers for headers in upstream.headers)


async def test_a_spent_allowance_stops_it_and_keeps_what_was_measured(site, upstream, tmp_path):
    upstream.script, user = counting(), await site.tenant(daily_tokens=14)
    command = ["--url", site.url, "--key", user.key, "bench", "chat", *QUICK, "--plot", tmp_path / "p.png"]
    status, printed = await submeter(*command)
    assert status == 1 and "total/s" in printed and "429" in printed and "allowance" in printed
    sent = len(upstream.bodies)
    assert "operator" in (await submeter(*command, "--save"))[1] and len(upstream.bodies) == sent


async def test_save_sets_the_chunk_on_the_base_model(site, upstream, tmp_path):
    upstream.script = counting()
    command = ["--url", site.url, "--key", ADMIN, "bench", "chat", *QUICK, "--plot", tmp_path / "p.svg", "--save"]
    status, printed = await submeter(*command)
    assert status == 0, printed
    chunk = (await site.operator.ok("GET", "/admin/models/base"))["chunk_tokens_per_s"]
    assert f"is {chunk:,} tokens/s" in printed
