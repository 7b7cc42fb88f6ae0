import asyncio

import pytest

from tests.support.site import config_for, eventually, in_process, remote
from tests.support.upstream import HANG, delta, refuses, says, usage

SEMANTIC = {"mode": "semantic", "embedding_endpoint": "embed"}


async def outcomes(*calls):
    return [(await call).headers["X-Cache"] for call in calls]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("submeter.db*"))


@pytest.fixture
async def team(site):
    await site.set(cache={"mode": "standard"})
    return await site.tenant()


async def test_a_hit_is_the_same_reply_and_costs_no_allowance(site, team, upstream):
    first, again, streamed = [await team.chat(max_tokens=5, stream=stream) for stream in (False, False, True)]
    assert [answer.headers["X-Cache"] for answer in (first, again, streamed)] == ["MISS", "HIT", "HIT"]
    assert first.said == again.said == streamed.said and first["usage"] == again["usage"]
    assert len(upstream.bodies) == 1 and await team.quota() == (5, 0)
    (row,) = (await site.operator.ok("GET", "/admin/usage"))["data"]
    assert [row[name] for name in ("requests", "completion_tokens", "cache_hits", "tokens_saved")] == [3, 5, 2, 24]
    assert row["cache_hit_rate"] == pytest.approx(2 / 3)
    await site.operator.ok("PATCH", f"/admin/tenants/{team.name}", {"daily_tokens": 0})
    assert await outcomes(team.chat(max_tokens=5)) == ["HIT"]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"stop": "x"},
        {"max_tokens": 9},
        {"user": "u"},
        {"safety_identifier": "u"},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"headers": {"X-cb-attr-topic": "rivers"}},
    ],
)
async def test_whatever_can_change_the_answer_is_in_the_key(team, change):
    assert await outcomes(team.chat(), team.chat(**change), team.chat(**change)) == ["MISS", "MISS", "HIT"]


async def test_another_tenant_or_model_version_misses(site, team):
    assert await outcomes(team.chat(), (await site.tenant()).chat()) == ["MISS", "MISS"]
    await site.operator.ok("PATCH", "/admin/models/base", {"version": "2"})
    assert await outcomes(team.chat()) == ["MISS"]


async def test_none_skips_reading_and_writing(team):
    none = {"X-cb-cache": "none"}
    assert await outcomes(team.chat(headers=none), team.chat(), team.chat(headers=none)) == ["MISS"] * 3


@pytest.mark.parametrize(
    "header", [("X-cb-cache", "semantic"), ("X-cb-cache-threshold", "nan"), ("X-cb-cache-expiry-duration", "10")]
)
async def test_a_bad_header_is_refused_by_name(team, header):
    answer = await team.chat(headers=dict([header]))
    assert (answer.status, answer["error"]["param"]) == (400, header[0])


@pytest.mark.parametrize(
    "cache",
    [{"mode": "both"}, SEMANTIC, {"mode": "standard", "ttl_s": 60}, SEMANTIC | {"embedding_endpoint": "chat"}],
)
async def test_bad_settings_are_refused(site, cache):
    assert (await site.operator.call("PATCH", "/admin/endpoints/chat", {"cache": cache})).status == 400


async def test_identical_misses_call_the_model_once_even_if_the_first_leaves(team, upstream):
    go = asyncio.Event()
    upstream.script = lambda body: [go, *says("Hi")(body)]
    first = asyncio.create_task(team.chat())
    await eventually(lambda: upstream.open)
    others = asyncio.gather(*(team.chat() for _ in range(20)))
    first.cancel()
    await eventually(lambda: len(upstream.bodies) == 2)
    go.set()
    assert sorted(answer.headers["X-Cache"] for answer in await others) == ["HIT"] * 19 + ["MISS"]
    assert len(upstream.bodies) == 2 and await team.settled() == 1


async def test_errors_and_filtered_or_aborted_replies_are_not_stored(site, team, upstream):
    upstream.script = lambda _: refuses(500, "no")
    assert (await team.chat()).status == 502
    upstream.script = lambda _: [delta("Half"), HANG]
    async with team.stream() as response:
        await response.content.readline()
    upstream.script = lambda _: [delta("Half", "abort"), "[DONE]"]
    assert await outcomes(team.chat(), team.chat()) == ["MISS", "MISS"]
    upstream.script = says("An Acme thing")
    await site.set(keywords="Acme")
    assert await outcomes(team.chat(), team.chat()) == ["MISS", "MISS"]
    await site.set(keywords=None)
    assert await outcomes(team.chat()) == ["MISS"]
    await site.set(keywords="thing")
    answer = await team.chat()
    assert (answer.headers["X-Cache"], answer.said) == ("HIT", ("An Acme ", "content_filter"))


async def test_tool_calls_replay_as_a_stream(team, upstream):
    calls = [
        {"index": i, "id": f"c{i}", "type": "function", "function": {"name": "f", "arguments": "{}"}} for i in (0, 1)
    ]
    upstream.script = lambda _: [
        *(delta(tool_calls=[c]) for c in calls),
        delta(finish="tool_calls"),
        usage(1, 2),
        "[DONE]",
    ]
    await team.chat()
    (event,) = (await team.chat(stream=True)).events
    assert event["choices"][0]["delta"]["tool_calls"] == calls and len(upstream.bodies) == 1


async def test_entries_survive_a_restart_and_leave_the_disk_when_they_expire(tmp_path, upstream, clock):
    upstream.script = lambda body: says(body["messages"][0]["content"] + "-reply")(body)
    config = config_for(remote(upstream), cache={"mode": "standard"})
    for expected in ("MISS", "HIT"):
        async with in_process(tmp_path, config, clock) as site:
            long = site.operator.chat("long", {"X-cb-cache-expiry-duration": "9000"})
            assert await outcomes(site.operator.chat("short"), long) == [expected] * 2
    async with in_process(tmp_path, config, clock) as site:
        assert b"short-reply" in on_disk(tmp_path)
        clock.now += 4000
        await eventually(lambda: b"short-reply" not in on_disk(tmp_path))
        assert await outcomes(site.operator.chat("short"), site.operator.chat("long")) == ["MISS", "HIT"]


async def test_a_purge_is_for_one_tenant(site, team):
    other = await site.tenant(role="manager")
    await outcomes(team.chat(), other.chat())
    assert (await other.call("DELETE", f"/admin/tenants/{team.name}/cache")).status == 404
    assert await other.ok("DELETE", f"/admin/tenants/{other.name}/cache") == {"deleted": 1}
    assert await outcomes(team.chat(), other.chat(), other.chat()) == ["HIT", "MISS", "HIT"]


async def test_a_full_cache_costs_the_tenant_that_holds_most(tmp_path, upstream, clock):
    upstream.script = says("x" * 100_000)
    config = config_for(remote(upstream), cache={"mode": "standard"})
    async with in_process(tmp_path, config, clock, SUBMETER_RESPONSE_CACHE_MB="2") as site:
        small, large = await site.tenant(), await site.tenant()
        await small.chat()
        for seed in range(60):
            clock.now += 1
            await large.chat(seed=seed)
        assert await outcomes(small.chat(), large.chat(seed=59), large.chat(seed=0)) == ["HIT", "HIT", "MISS"]
    assert len(on_disk(tmp_path)) < 3 * 2**20


@pytest.fixture
async def asker(embedding_site):
    await embedding_site.set(cache=SEMANTIC)
    return await embedding_site.tenant()


async def test_a_rewording_hits_for_its_own_tenant_only(embedding_site, asker):
    await asker.chat("What's Python?")
    for rewording in ("Tell me about Python", "Explain Python"):
        headers = (await asker.chat(rewording)).headers
        assert headers["X-Cache"] == "HIT" and 0.75 < float(headers["X-cb-match-score"]) < 1
    strict = asker.chat("Explain Python", {"X-cb-cache-threshold": "0.99"})
    assert await outcomes((await embedding_site.tenant()).chat("Explain Python"), strict) == ["MISS", "MISS"]


def after(*texts, role="user"):
    return [{"role": role, "content": text} for text in texts[:-1]] + [{"role": "user", "content": texts[-1]}]


MANUAL = "Hold the drill firmly and keep the cord away from the bit. " * 30


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (after("The Nile", "How long is it?"), after("The Rhine", "How long is it?")),
        (after("Be brief", "What is Python?", role="system"), after("Be long", "What is Python?", role="system")),
        (after(MANUAL + "List the tools"), after(MANUAL + "List the hazards")),
        *(
            (after(task, "What's Python?", role=role), after(task, "Explain Python", role=role))
            for role in ("system", "user")
            for task in ("Translate into French.", "Rate each message from 1 to 5.", "Traduis le message en français.")
        ),
        (after("How do I lock my card?"), after("How do I unlock my card?")),
        (after("Trains from Paris to Rome"), after("Trains from Rome to Paris")),
    ],
)
async def test_similar_is_not_the_same(asker, first, second):
    assert await outcomes(asker.chat(messages=first), asker.chat(messages=second)) == ["MISS", "MISS"]


async def test_an_ordinary_system_prompt_does_not_stand_in_the_way(asker):
    system = "You are a helpful assistant for our customers. Answer their questions briefly."
    calls = [asker.chat(messages=after(system, text, role="system")) for text in ("What's Python?", "Explain Python")]
    assert await outcomes(*calls) == ["MISS", "HIT"]


async def test_both_has_a_default_and_an_override(embedding_site, asker):
    await embedding_site.set(cache=SEMANTIC | {"mode": "both"})
    calls = asker.chat("What's Python?"), asker.chat("Explain Python", {"X-cb-cache": "semantic"})
    assert await outcomes(*calls, asker.chat("Explain Python")) == ["MISS", "HIT", "MISS"]


@pytest.mark.parametrize("more", [{}, {"metric": "euclidean"}, {"metric": "dot_product", "dimensions": 100}])
async def test_without_verify_distance_alone_decides(embedding_site, asker, clock, more):
    await embedding_site.set(cache=SEMANTIC | {"verify": False} | more)
    for _ in range(2):  # The second round finds the index full of expired entries.
        for number in range(20):
            await asker.chat(f"Spell {7**number}", {"X-cb-cache": "semantic", "X-cb-cache-threshold": "1"})
        calls = map(asker.chat, ["Trains from Paris to Rome", "Trains from Rome to Paris", "A recipe for soup"])
        assert await outcomes(*calls) == ["MISS", "HIT", "MISS"]
        clock.now += 4000
    assert await outcomes(asker.chat("a " * 300 + "tool"), asker.chat("a " * 300 + "hazard")) == ["MISS", "MISS"]


async def test_with_the_embedder_down_requests_go_on_as_exact_only(embedding_site, asker):
    await asker.chat("What's Python?")
    await embedding_site.operator.ok("PATCH", "/admin/clusters/vectors", {"replicas": 0})
    assert await outcomes(*map(asker.chat, ["Explain Python", "Explain Python"])) == ["MISS", "HIT"]
