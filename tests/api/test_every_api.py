"""The rules of the one pipeline, as a caller of each API meets them: whole, streamed and in a batch."""

import asyncio
import base64
import json
import re
import struct

import pytest

from submeter.jobs import attempts
from tests.support.apis import EMBEDDING, EVERY, LIVE, among, ask, request_for
from tests.support.batches import reaches, results, submit
from tests.support.scripts import CITY, breaks_off, call, ends, lengths, thinks_and_calls
from tests.support.site import Clock, config_for, eventually, in_process, remote, with_embedder
from tests.support.upstream import HANG, Upstream, delta, says, words

WITH_TOOLS = among(EVERY, "chat", "responses", "messages")
BLOCKED = "holds a word that this endpoint blocks"


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    async with Upstream().running() as upstream, Upstream().running() as embedder:
        embedder.script = lengths
        cache = {"mode": "semantic", "embedding_endpoint": "embed"}
        config = with_embedder(config_for(remote(upstream), keywords="Zephyr"), remote(embedder))
        config["endpoints"].append({"name": "cached", "cluster": "pool", "shared": True, "cache": cache})
        async with in_process(tmp_path_factory.mktemp("apis"), config, clock := Clock()) as site:
            site.upstream, site.clock = upstream, clock
            yield await site.ready()


@pytest.fixture
def upstream(site):
    site.upstream.script, site.upstream.bodies = words, []
    return site.upstream


@pytest.fixture
async def team(site, upstream):
    return await site.tenant(daily_tokens=100)


@pytest.mark.parametrize("way", LIVE)
async def test_of_twenty_at_once_two_fit_and_the_next_day_starts_afresh(site, team, way):
    outcomes = await asyncio.gather(*(ask(team, way, tokens=40) for _ in range(20)))
    assert sorted(outcome.status for outcome in outcomes) == [200] * 2 + [429] * 18
    assert await team.settled() == 80 == await site.ledger(team.name)
    site.clock.now += 86_400
    assert (await ask(team, way, tokens=100)).text == " w" * 100


@pytest.mark.parametrize("way", LIVE)
async def test_a_client_that_leaves_stops_the_model_and_pays_once(site, team, upstream, way):
    upstream.script = lambda _: [*map(delta, "abcde"), HANG]
    path, body = request_for(way)
    asking = asyncio.create_task(team.call("POST", path, body))
    await eventually(lambda: upstream.open)
    await team.quota()  # By its answer, the server has read the five chunks.
    asking.cancel()
    await eventually(lambda: not upstream.open)
    assert await team.settled() == 5 == await site.ledger(team.name)


@pytest.mark.parametrize("way", EVERY)
async def test_a_failure_midway_is_an_error_and_leaves_nothing_reserved(site, team, upstream, way, monkeypatch):
    monkeypatch.setattr(attempts, "RETRY_PAUSES_S", ())
    upstream.script = breaks_off
    assert (await ask(team, way)).error
    assert await team.settled() == await site.ledger(team.name, "allowance_tokens") <= 1


@pytest.mark.parametrize("way", EVERY)
@pytest.mark.parametrize("texts", [["a🦉", "\u2028𠮷\r\n", "data: {"], [], ["Zephyr", "ine"]])
async def test_any_text_or_none_arrives_as_it_was_said(team, upstream, way, texts):
    upstream.script = says(*texts)
    outcome = await ask(team, way)
    assert (outcome.text, outcome.error, await team.settled()) == ("".join(texts), None, len(texts))


@pytest.mark.parametrize("way", EVERY)
async def test_a_keyword_gets_neither_in_nor_out(team, upstream, way):
    assert BLOCKED in (await ask(team, way, "是Zephyr的")).error and not upstream.bodies
    upstream.script = lambda _: [*map(delta, ["It is ", "Zep", "hyr", "."]), HANG]
    outcome = await ask(team, way)
    assert outcome.text == "It is " and re.search("content_filter|refusal", outcome.raw) and "Zep" not in outcome.raw


def _hidden(api):
    """In a call's escaped arguments, in its result, and in a second part."""
    escaped, hello = r'{"a": "\u005aephyr"}', {"role": "user", "content": "Hello"}
    kind = "input_text" if api == "responses" else "text"
    parts = {"role": "user", "content": [{"type": kind, "text": text} for text in ("Hi", "Zephyr")]}
    made, result = {
        "chat": (
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": escaped}}]},
            {"role": "tool", "tool_call_id": "1", "content": "Zephyr"},
        ),
        "responses": (
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": escaped},
            {"type": "function_call_output", "call_id": "1", "output": "Zephyr"},
        ),
        "messages": (
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": "\nZephyr"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Zephyr"}]},
        ),
    }[api]
    return [hello, made, hello], [hello, result], [parts]


@pytest.mark.parametrize("way", WITH_TOOLS)
async def test_a_keyword_is_found_in_calls_results_and_later_parts(team, upstream, way):
    for history in _hidden(way.split()[0]):
        assert BLOCKED in (await ask(team, way, history)).error
    upstream.script = ends(call(0, '{"a": "\\u005', "f"), call(0, 'aephyr"}'), finish="tool_calls")
    raw = (await team.call("POST", *request_for(way.removesuffix(" batch")))).text
    assert re.search("content_filter|refusal", raw) and not re.search("u005|ephyr", raw)


@pytest.mark.parametrize("way", EVERY)
async def test_the_cache_serves_only_its_own_tenants_same_request(site, team, upstream, way):
    async def calls_model(user, said="How do I lock my card?", **fields):
        before = len(upstream.bodies)
        assert (await ask(user, way, said, model="cached", **fields)).text.startswith(" w")
        return len(upstream.bodies) > before

    assert await calls_model(team) and not await calls_model(team)
    assert await team.settled() == 10 == await site.ledger(team.name, "allowance_tokens")
    assert await calls_model(team, "How can I lock my card?") == way.startswith("completions")
    assert await calls_model(team, "How do I unlock my card?") and await calls_model(await site.tenant())
    assert await calls_model(team, **({"tokens": 9} if way.startswith("responses") else {"stop": "END"}))


@pytest.mark.parametrize("way", among(EVERY, "chat", "responses", "messages", "prompt"))
async def test_a_near_miss_is_a_miss(team, upstream, way):
    manual = "Hold the drill firmly. " * 30
    texts = [f"{manual}List the tools", f"{manual}List the hazards", "Paris to Rome, 17 km", "Rome to Paris, 17 km"]
    for count, said in enumerate([*texts, "Paris to Rome, 71 km", "Who was he?", "Who is he?"], 1):
        await ask(team, way, said, model="cached")
        assert len(upstream.bodies) == count, said


@pytest.mark.parametrize("way", WITH_TOOLS)
async def test_one_question_misses_after_another_turn_or_system_prompt_or_in_another_format(team, upstream, way):
    api, schema = way.split()[0], {"type": "json_schema", "schema": CITY}
    question, system = (
        {"role": "user", "content": "How long is it?"},
        {"responses": "instructions", "messages": "system"},
    )
    formats = {
        "chat": {"response_format": {"type": "json_object"}},
        "responses": {"text": {"format": schema | {"name": "city"}}},
        "messages": {"output_config": {"format": schema}},
    }
    cases = [([question], {}), ([question], formats[api])]
    for river in ("The Nile", "The Rhine"):
        cases.append(([{"role": "user", "content": river}, {"role": "assistant", "content": "Yes?"}, question], {}))
        own_field = api in system and ([question], {system[api]: river})
        cases.append(own_field or ([{"role": "system", "content": river}, question], {}))
    for said, fields in cases * 2:
        assert (await ask(team, way, said, model="cached", **fields)).text
    assert len(upstream.bodies) == len(cases)


@pytest.mark.parametrize("way", among(EVERY, "chat", "completions", "prompt"))
async def test_another_seed_misses(team, upstream, way):
    for seed in (1, 2, 1):
        query = {"query": f"PROMPT 'Hello' OPTIONS (max_tokens = 10, seed = {seed}) USING cached"}
        assert (await ask(team, way, model="cached", **(query if "prompt" in way else {"seed": seed}))).text
    assert [body["seed"] for body in upstream.bodies] == [1, 2]


@pytest.mark.parametrize("way", WITH_TOOLS)
async def test_two_calls_are_the_same_fresh_or_cached_and_other_tools_miss(team, upstream, way):
    upstream.script = thinks_and_calls
    for name in ("weather", "weather", "climate"):
        tool = {
            "chat": {"type": "function", "function": {"name": name, "parameters": CITY}},
            "responses": {"type": "function", "name": name, "parameters": CITY},
            "messages": {"name": name, "input_schema": CITY},
        }[way.split()[0]]
        outcome = await ask(team, way, model="cached", tools=[tool])
        assert (outcome.text, outcome.calls) == ("Let me look.", [{"city": "Oslo"}, {"city": "Rome"}])
    assert len(upstream.bodies) == 2


async def test_another_tenants_endpoint_is_as_if_absent(site, team, upstream):
    owner = await site.tenant(role="manager", limits={"units": 1})
    await owner.ok("POST", "/admin/clusters", {"name": "hers", "model": "base"})
    await owner.ok("POST", "/admin/endpoints", {"name": "hers", "cluster": "hers"})
    assert {(await ask(team, way, model="hers")).status for way in EVERY} == {404} and not upstream.bodies


async def test_embeddings_keep_to_keywords_and_to_their_own_tenants_endpoints(site, team):
    owner = await site.tenant(role="manager", limits={"units": 1})
    await owner.ok("POST", "/admin/clusters", {"name": "hers", "model": "embedder"})
    await owner.ok("POST", "/admin/endpoints", {"name": "hers", "cluster": "hers", "keywords": "Zephyr"})
    for way in EMBEDDING:
        assert BLOCKED in (await ask(owner, way, ["Hello", "是Zephyr的"], model="hers")).error
        assert (await ask(team, way, model="hers")).status == 404


@pytest.mark.parametrize("way", ["chat", "completions", "embeddings"])
async def test_a_batch_file_is_read_alike_whatever_it_calls(team, way):
    path, body = request_for(way, "a\u2028b")
    one, two = (
        json.dumps({"custom_id": name, "method": "POST", "url": path, "body": body}, ensure_ascii=False)
        for name in "12"
    )
    good, bad = await results(team, await submit(team, f"{one}\r\n\r\n{two}\r\n".encode("utf-8-sig"), path))
    assert (len(good), bad) == (2, [])
    (fault,) = (await reaches(team, await submit(team, [one, two, one], path), "failed"))["errors"]["data"]
    assert (fault["line"], fault["code"]) == (3, "duplicate_custom_id")


async def test_a_batch_embeds_as_a_live_call_does(team):
    bodies = [{"input": "", "model": "embed"}, {"input": [], "model": "embed"}, {"input": [[1, 2]], "model": "embed"}]
    bodies.append({"input": "abc", "model": "embed", "encoding_format": "base64"})
    lines = [{"custom_id": str(body), "method": "POST", "url": "/v1/embeddings", "body": body} for body in bodies]
    (good,), bad = await results(team, await submit(team, list(map(json.dumps, lines)), "/v1/embeddings"))
    assert [each["response"]["status_code"] for each in bad] == [400] * 3 and "check_embedding_ctx" in str(bad[2])
    assert struct.unpack("<2f", base64.b64decode(good["response"]["body"]["data"][0]["embedding"])) == (3, 1)
