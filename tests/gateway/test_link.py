import asyncio
import itertools

import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from submeter.gateway.events import EventReader
from tests.support.site import HELLO, config_for, eventually, in_process, remote, with_embedder
from tests.support.upstream import DROP, HANG, Upstream, delta, refuses, usage, words

CALLS = [
    delta(tool_calls=[{"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": ""}}]),
    delta(tool_calls=[{"index": 0, "function": {"arguments": '{"x": '}}]),
    delta(tool_calls=[{"index": 0, "function": {"arguments": "1}"}}]),
    delta(tool_calls=[{"index": 1, "id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}}]),
    delta(finish="tool_calls"),
    usage(7, 9),
]
WHOLE_CALLS = [
    {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}},
    {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}},
]


def whole(message, **more):
    return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], **more})


@pytest.mark.parametrize("script", [lambda _: CALLS, lambda _: whole({"tool_calls": WHOLE_CALLS})])
async def test_two_tool_calls_arrive_the_same_every_way(site, upstream, script):
    team, upstream.script = await site.tenant(), script
    assert (await team.chat())["choices"][0]["message"]["tool_calls"] == WHOLE_CALLS
    async with team.sdk.chat.completions.stream(model="chat", messages=HELLO) as stream:
        calls = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert [(call.index, call.id, call.function.arguments) for call in calls] == [(0, "a", '{"x": 1}'), (1, "b", "{}")]


async def test_a_reply_with_no_text_still_has_a_role_and_usage_comes_only_if_asked(site, upstream):
    team, upstream.script = await site.tenant(), lambda body: words(body, 0)
    (only,) = (await team.chat(stream=True)).events
    assert only["choices"][0]["delta"]["role"] == "assistant" and only["model"] == "chat" and "usage" not in only
    answer = await team.chat(stream=True, stream_options={"include_usage": True})
    assert (answer.events[-1]["choices"], answer.events[-1]["usage"]["prompt_tokens"]) == ([], 7)
    assert answer.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize("ending", [[DROP], [], [{"error": {"message": "out of memory"}}], ["{not json"]])
async def test_a_failure_after_the_first_chunk_makes_the_sdk_raise(site, upstream, ending):
    team, upstream.script = await site.tenant(), lambda body: [delta("a"), *ending]
    stream = await team.sdk.chat.completions.create(model="chat", messages=HELLO, stream=True)
    assert (await anext(stream)).choices[0].delta.content == "a"
    with pytest.raises(openai.APIError):
        await anext(stream)
    assert await team.quota() == (1, 0)


async def test_a_request_that_produced_nothing_is_tried_again(site, upstream):
    team = await site.tenant()
    upstream.script = lambda body: [delta(role="assistant"), DROP] if len(upstream.bodies) == 1 else words(body)
    assert (await team.chat(max_tokens=2))["choices"][0]["message"]["content"] == " w w"


async def test_a_plain_answer_without_usage_is_estimated(site, upstream):
    team, upstream.script = await site.tenant(), lambda _: whole({"content": "x" * 400})
    assert (await team.chat())["usage"]["completion_tokens"] == 100


@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (422, 400), (401, 502), (404, 502), (429, 429), (500, 502)])
async def test_only_a_complaint_about_the_request_is_passed_on(site, upstream, theirs, ours):
    team, upstream.script = await site.tenant(), lambda _: refuses(theirs, "their words")
    answer = await team.chat(stream=True)
    assert (answer.status, "their words" in answer.message) == (ours, ours == 400)
    assert await team.quota() == (0, 0)


async def test_a_remote_server_gets_its_own_key_and_name_and_each_tenants_salt(tmp_path, upstream, clock):
    config = config_for(remote(upstream) | {"api_key_env": "THEIR_KEY"})
    async with in_process(tmp_path, config, clock, THEIR_KEY="theirs") as site:
        for _ in range(2):
            await (await site.tenant()).chat(metadata={"a": "b"}, tools=[{"type": "function"}])
    first, second = upstream.bodies
    assert (upstream.headers[0]["Authorization"], first["model"], first["stream"]) == (
        "Bearer theirs",
        "its-name",
        True,
    )
    assert first["cache_salt"] != second["cache_salt"]
    assert "tools" in first and not {"metadata", "priority", "fit_context"} & first.keys()


async def test_a_strict_server_is_spoken_to_in_its_own_terms(site, upstream):
    def strict(body):
        if "cache_salt" in body:
            return refuses(400, "Unknown parameter: 'cache_salt'.")
        if "max_tokens" in body:
            return refuses(400, "Use 'max_completion_tokens'.", param="max_tokens")
        return words(body, body["max_completion_tokens"])

    team, upstream.script = await site.tenant(), strict
    assert [(await team.chat(max_tokens=3))["usage"]["completion_tokens"] for _ in range(2)] == [3, 3]
    assert not any("cache_salt" in body for body in upstream.bodies[-2:])


async def test_the_default_length_gives_way_to_a_remote_context(site, upstream):
    team = await site.tenant()
    upstream.script = lambda body: refuses(400, "maximum context length") if "max_tokens" in body else words(body, 9)
    assert (await team.chat())["usage"]["completion_tokens"] == 9
    assert (await team.chat(max_tokens=128)).code == (400, "context_length_exceeded")


async def test_only_a_remote_server_enforces_its_context(site, upstream):
    team, upstream.script = await site.tenant(), lambda body: words(body, 1)
    assert (await team.ok("GET", "/v1/models/chat"))["context_tokens"] == 8192
    assert (await team.chat(prompt := "word " * 9000, max_tokens=9000)).status == 200
    assert (upstream.bodies[-1]["messages"][0]["content"], upstream.bodies[-1]["max_tokens"]) == (prompt, 9000)


async def test_a_url_that_lacks_v1_is_not_taken_for_ready(tmp_path, upstream, clock):
    config = config_for(remote(upstream) | {"url": upstream.url.removesuffix("/v1")})
    async with in_process(tmp_path, config, clock) as site:
        assert f"Set it to {upstream.url}." in (await site.cluster_is("failed"))["reason"]


async def test_a_remote_server_that_goes_away_and_returns(tmp_path, clock):
    async with Upstream().running() as upstream:
        pass
    async with in_process(tmp_path, config_for(remote(upstream)), clock) as site:
        team = await site.tenant()
        assert "Cannot connect" in (await site.cluster_is("failed"))["reason"]
        assert (await team.chat()).code == (503, "model_unavailable")
        assert (await site.stranger.call("GET", "/ready")).status == 503
        async with upstream.running(upstream.port):
            await site.cluster_is("ready again")
            assert (await team.chat()).status == (await site.stranger.call("GET", "/ready")).status == 200


@pytest.mark.parametrize(("events", "code"), [([delta("a"), HANG], "replica_lost"), (HANG, "model_unavailable")])
async def test_calls_on_a_lost_server_are_ended(site, upstream, events, code):
    team, upstream.script = await site.tenant(), lambda _: events
    call = asyncio.create_task(team.chat())
    await eventually(lambda: upstream.bodies)
    upstream.health = 401
    assert (await call)["error"]["code"] == code


@given(st.lists(st.text().filter(lambda text: text.strip() == text != "" and "\n" not in text)), st.data())
def test_events_survive_any_split(texts, data):
    end = data.draw(st.sampled_from(["\n", "\r\n"]))
    stream = "".join(f": comment{end}event: x{end}data: {text}{end}{end}" for text in texts).encode()
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(stream))))), len(stream)]
    reader = EventReader()
    events = [event for start, stop in itertools.pairwise(cuts) for event in reader.feed(stream[start:stop])]
    assert events == [text.encode() for text in texts]


@pytest.mark.parametrize("index", [{}, {"index": None}])
async def test_calls_with_no_index_stay_apart(site, upstream, index):
    upstream.script = lambda _: [
        *(delta(tool_calls=[call | index]) for call in WHOLE_CALLS),
        delta(finish="tool_calls"),
    ]
    assert (await site.operator.chat())["choices"][0]["message"]["tool_calls"] == WHOLE_CALLS


async def test_choices_that_never_came_are_not_made_up(site, upstream):
    upstream.script = lambda body: words(body | {"n": 1})
    assert (await site.operator.chat(n=3))["error"]["param"] == "n"
    upstream.script = lambda _: ["[DONE]"]
    assert (await site.operator.chat()).status == 502


async def test_an_error_in_a_stream_does_not_reach_the_tenant_word_for_word(site, upstream):
    upstream.script = lambda _: [delta("a"), {"error": {"message": "org-secret is over its limit"}}]
    assert "org-secret" not in (await site.operator.chat(stream=True)).text


async def test_a_wide_request_keeps_no_other_tenant_waiting(site, upstream):
    upstream.script = lambda body: [HANG] if body.get("n") else words(body)
    wide = asyncio.create_task((await site.tenant()).chat(n=128))
    await eventually(lambda: upstream.open)
    assert (await (await site.tenant()).chat()).status == 200
    wide.cancel()


async def test_a_client_that_stops_reading_gives_up_its_place(site, upstream, monkeypatch):
    monkeypatch.setattr("submeter.api.streaming.STALL_S", 0.2)
    team, upstream.script = await site.tenant(), lambda _: [*[delta("x" * 10**6)] * 100, HANG]
    async with team.stream():
        assert 0 < await team.settled() < 100


async def test_a_server_too_busy_for_health_checks_lives_while_it_streams(site, upstream):
    ticks = [asyncio.Event() for _ in range(25)]
    upstream.script = lambda body: [*(each for tick in ticks for each in (tick, delta("a"))), delta(finish="stop")]
    call = asyncio.create_task(site.operator.chat())
    await eventually(lambda: upstream.open)
    for tick in ticks:
        tick.set()
        await asyncio.sleep(0.1)
        upstream.health = 503
        assert (await site.operator.ok("GET", "/admin/clusters/pool"))["state"] == "ready"
    assert (await call).said == ("a" * 25, "stop")


async def test_the_replicas_of_one_server_share_its_health_check(tmp_path, clock):
    async with Upstream().running() as upstream:
        config = config_for(remote(upstream))
        config["clusters"][0]["replicas"] = 500
        async with in_process(tmp_path, config, clock) as site:
            await site.ready()
            await eventually(lambda: upstream.checks >= 3)
            assert upstream.checks < 100


@pytest.mark.parametrize("tokens", [-1, 2**64 - 1])
async def test_an_impossible_count_fails_only_its_own_request(site, upstream, tokens):
    await site.operator.ok("POST", "/admin/apply", with_embedder(config_for(remote(upstream)), remote(upstream)))
    vectors = {"data": [{"embedding": [1.0]}], "usage": {"prompt_tokens": tokens}}
    upstream.script = lambda body: web.json_response(vectors) if "input" in body else [usage(tokens, 1)]
    team = await site.tenant()
    assert (await team.embed("a")).status == (await team.chat()).status == 502
    upstream.script = words
    assert (await team.chat()).status == 200
