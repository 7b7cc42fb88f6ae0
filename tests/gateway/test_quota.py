import asyncio
import contextlib
import random
import sqlite3
from datetime import datetime

import openai
import pytest

from tests.support.site import HELLO, config_for, eventually, in_process, remote
from tests.support.upstream import DROP, HANG, delta, refuses, words


async def test_only_generated_tokens_are_charged(site, upstream):
    team, upstream.script = await site.tenant(), lambda body: words(body, 5)
    answer = await team.chat()
    assert upstream.bodies[0]["max_tokens"] == 128
    assert answer["usage"]["total_tokens"] == 12
    assert answer.headers["x-ratelimit-remaining-tokens"] == "19995"
    assert await team.quota() == (5, 0)
    assert await site.ledger(team.name, "prompt_tokens") == 7


async def test_landing_on_the_limit_passes_and_one_more_token_does_not(site, upstream):
    team = await site.tenant(daily_tokens=100)
    assert (await team.chat(max_tokens=10)).status == 200
    refused = await team.chat(max_tokens=31, n=3)
    assert refused.code == (429, "daily_token_limit_exceeded")
    assert "10 used + 0 reserved + 93 expected (max_tokens 31 x n 3) = 103, and the limit is 100" in refused.message
    assert "2030-06-16T00:00:00+00:00" in refused.message and "max_tokens to 30" in refused.message
    assert refused.headers["x-should-retry"] == "false"
    assert len(upstream.bodies) == 1
    assert (await team.chat(max_completion_tokens=30, n=3)).status == 200
    with pytest.raises(openai.RateLimitError):
        await team.sdk.chat.completions.create(model="chat", messages=HELLO, max_tokens=1)


async def test_every_prompt_of_a_completion_counts(site):
    team = await site.tenant(daily_tokens=100)
    refused = await team.call("POST", "/v1/completions", {"model": "chat", "prompt": ["a", "b", "c"], "max_tokens": 34})
    assert "102 expected (max_tokens 34 x prompts 3)" in refused.message


@pytest.mark.parametrize(("limit", "requests", "admitted"), [(100, 20, 2), (2000, 200, 50)])
async def test_concurrent_requests_never_pass_the_limit(site, upstream, limit, requests, admitted):
    team, gate = await site.tenant(daily_tokens=limit), asyncio.Event()
    upstream.script = lambda body: [gate, *words(body)]
    calls = [asyncio.create_task(team.chat(max_tokens=40)) for _ in range(requests)]
    await eventually(lambda: sum(call.done() for call in calls) == requests - admitted)
    assert {call.result().headers["x-should-retry"] for call in calls if call.done()} == {"true"}
    assert await team.quota() == (0, 40 * admitted)
    gate.set()
    assert sum(answer.status == 200 for answer in await asyncio.gather(*calls)) == admitted
    assert await team.quota() == (40 * admitted, 0)


@pytest.mark.parametrize("seed", range(3))
async def test_whatever_happens_to_requests_the_counter_equals_the_ledger(site, upstream, seed):
    team, dice = await site.tenant(daily_tokens=600), random.Random(seed)
    fates = {
        "answers": lambda body: words(body, dice.randint(0, body["max_tokens"])),
        "overruns": lambda body: words(body, 50),
        "refuses": lambda body: refuses(dice.choice([400, 429, 500]), "no"),
        "breaks": lambda body: [delta("a"), DROP],
        "hangs": lambda body: [delta("a"), HANG],
    }
    upstream.script = lambda body: fates[body["user"]](body)

    async def request(fate):
        await asyncio.sleep(dice.random() / 10)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(dice.choice([0.002, 0.02, 0.5 if fate == "hangs" else None])):
                await team.chat(max_tokens=dice.randint(1, 30), stream=dice.random() < 0.5, user=fate)

    await asyncio.gather(*map(request, dice.choices(list(fates), k=150)))
    await eventually(lambda: upstream.open == 0)
    assert 0 < await team.settled() == await site.ledger(team.name) <= 600


async def test_a_closed_stream_stops_and_is_charged_once(site, upstream):
    team, upstream.script = await site.tenant(), lambda body: [*[delta("w")] * 5, HANG]
    async with team.stream(max_tokens=500) as response:
        for _ in range(5):
            await response.content.readuntil(b"\n\n")
    await eventually(lambda: upstream.open == 0)
    assert await team.settled() == 5
    assert await site.ledger(team.name, "requests") == 1


async def test_running_usage_counts_before_chunks(site, upstream):
    team = await site.tenant()
    upstream.script = lambda body: [delta("many words", usage={"prompt_tokens": 3, "completion_tokens": 9}), DROP]
    assert (await team.chat()).code == (502, "replica_lost")
    assert await team.quota() == (9, 0)


async def test_a_server_that_ignores_max_tokens_is_cut(site, upstream):
    team, upstream.script = await site.tenant(daily_tokens=10), lambda body: words(body, 50)
    (choice,) = (await team.chat(max_tokens=10))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (" w" * 10, "length")
    assert await team.quota() == (10, 0)


@pytest.mark.parametrize(
    ("zone", "spent", "midnight"),
    [
        ("Asia/Kolkata", "2030-06-15T23:59+05:30", "2030-06-16T00:00+05:30"),
        ("America/New_York", "2030-03-10T00:00-05:00", "2030-03-11T00:00-04:00"),
        ("America/New_York", "2030-11-03T00:00-04:00", "2030-11-04T00:00-05:00"),
        ("America/Havana", "2030-03-09T12:00-05:00", "2030-03-10T01:00-04:00"),
    ],
)
async def test_the_allowance_resets_at_local_midnight(site, clock, zone, spent, midnight):
    team = await site.tenant(daily_tokens=10, timezone=zone)
    clock.set(spent)
    await team.chat(max_tokens=10)
    assert (await team.ok("GET", "/v1/quota"))["resets_at"] == datetime.fromisoformat(midnight).timestamp()
    clock.set(midnight)
    clock.now -= 1
    assert (await team.chat(max_tokens=1)).status == 429
    clock.now += 1
    assert (await team.chat(max_tokens=10)).status == 200


async def test_a_stream_across_midnight_is_charged_to_the_day_it_began(site, upstream, clock):
    team, gate = await site.tenant(), asyncio.Event()
    upstream.script = lambda body: [gate, *words(body)]
    call = asyncio.create_task(team.chat(max_tokens=8))
    await eventually(lambda: upstream.open)
    clock.now += 86_400
    gate.set()
    await call
    assert await team.quota() == (0, 0)
    clock.now -= 86_400
    assert await team.quota() == (8, 0)


async def test_one_allowance_spans_endpoints_and_restarts(tmp_path, upstream, clock):
    config = config_for(remote(upstream))
    config["endpoints"].append({"name": "other", "cluster": "pool", "shared": True, "default_max_tokens": 7})
    async with in_process(tmp_path, config, clock) as site:
        team = await site.tenant("team")
        await team.chat(max_tokens=3), await team.chat(model="other")
    async with in_process(tmp_path, config, clock) as team.site:
        assert await team.quota() == (10, 0)


async def test_without_the_store_requests_are_refused_and_no_usage_is_lost(site, upstream, tmp_path):
    team, gate = await site.tenant(), asyncio.Event()
    upstream.script = lambda body: [gate, *words(body)]
    under_way = asyncio.create_task(team.chat(max_tokens=4))
    await eventually(lambda: upstream.open)
    with contextlib.closing(sqlite3.connect(tmp_path / "submeter.db")) as database:
        database.execute("ALTER TABLE meters RENAME TO away")
        gate.set()
        assert (await under_way).code == (await team.chat()).code == (503, "store_unavailable")
        database.execute("ALTER TABLE away RENAME TO meters")
    assert len(upstream.bodies) == 1
    assert (await team.chat(max_tokens=1)).status == 200
    assert await team.quota() == (5, 0)


async def test_requests_per_minute(site, clock):
    team = await site.tenant(requests_per_minute=2)
    assert [(await team.chat(max_tokens=1)).status for _ in range(2)] == [200, 200]
    refused = await team.chat()
    assert (refused.code, refused.headers["retry-after"]) == ((429, "rate_limit_exceeded"), "30")
    clock.now += 30
    assert (await team.chat()).status == 200


async def test_a_request_whose_body_is_slow_does_not_refill_the_rate(site, clock):
    team, waiting, rest = await site.tenant(requests_per_minute=2), asyncio.Event(), asyncio.Event()

    async def slowly():
        yield b"{"
        waiting.set()
        await rest.wait()
        yield b'"model": "chat", "prompt": "Hello"}'

    slow = asyncio.create_task(team.call("POST", "/v1/completions", data=slowly()))
    await waiting.wait()
    await team.quota()  # By its answer, the server has read the slow request's head.
    clock.now += 60
    assert [(await team.chat(max_tokens=1)).status for _ in range(3)] == [200, 200, 429]
    rest.set()
    await slow
    assert (await team.chat(max_tokens=1)).status == 429


async def test_a_history_is_not_read_past_the_rate(site):
    team, body = await site.tenant(requests_per_minute=1), {"model": "chat", "previous_response_id": "absent"}
    assert [(await team.call("POST", "/v1/responses", body)).status for _ in range(2)] == [404, 429]
