"""The allowance at the end of a day and of a process, through each API. Each way has a tenant of its own."""

import asyncio
import time

import pytest

from tests.support.apis import EVERY, LIVE, ask, each_of
from tests.support.site import as_command, config_for, eventually, in_process, remote
from tests.support.upstream import HANG, delta, words

TEN = " w" * 10


@pytest.mark.parametrize(
    ("zone", "spent", "midnight"),
    [
        ("Asia/Kolkata", "2030-06-15T23:59+05:30", "2030-06-16T00:00+05:30"),
        ("America/New_York", "2031-03-09T00:00-05:00", "2031-03-10T00:00-04:00"),
        ("America/New_York", "2030-11-03T00:00-04:00", "2030-11-04T00:00-05:00"),
    ],
)
async def test_a_spent_allowance_comes_back_once_at_local_midnight(site, clock, zone, spent, midnight):
    teams = await each_of(EVERY, lambda _: site.tenant(daily_tokens=10, timezone=zone))
    pausing = ["chat batch", "completions batch"]  # A PROMPT query is checked whole, before it becomes a batch.
    refused = [way for way in EVERY if way not in pausing]

    async def answer(way):
        outcome = await ask(teams[way], way)
        return outcome.text or outcome.status

    async def paused():
        newest = [(await teams[way].ok("GET", "/v1/batches"))["data"][0] for way in pausing]
        return all(f"goes on at {midnight[:16]}" in batch.get("reason", "") for batch in newest)

    clock.set(spent)
    assert await each_of(EVERY, answer) == dict.fromkeys(EVERY, TEN)
    clock.set(midnight)
    clock.now -= 1
    waiting = asyncio.create_task(each_of(pausing, answer))
    assert await each_of(refused, answer) == dict.fromkeys(refused, 429)
    await eventually(paused)
    clock.now += 1
    assert await each_of(refused, answer) | await waiting == dict.fromkeys(EVERY, TEN)
    clock.now += 86_399  # The server's own midnight has passed, and the tenant's next has not.
    assert await each_of(refused, answer) == dict.fromkeys(refused, 429)
    assert await each_of(EVERY, lambda way: teams[way].quota()) == dict.fromkeys(EVERY, (10, 0))


async def test_a_reply_across_midnight_is_charged_to_the_day_it_began(site, upstream, clock):
    teams = await each_of(EVERY, lambda _: site.tenant(daily_tokens=10, timezone="Asia/Kolkata"))
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"concurrency": 32})
    midnight = asyncio.Event()
    upstream.script = lambda body: [*(said := list(words(body)))[:2], midnight, *said[2:]]
    clock.set("2030-06-15T23:59:59+05:30")
    asking = asyncio.create_task(each_of(EVERY, lambda way: ask(teams[way], way)))
    await eventually(lambda: upstream.open == len(EVERY))
    clock.now += 1
    assert await each_of(EVERY, lambda way: teams[way].quota()) == dict.fromkeys(EVERY, (0, 0))
    midnight.set()
    assert {outcome.text for outcome in (await asking).values()} == {TEN}
    assert await each_of(EVERY, lambda way: teams[way].quota()) == dict.fromkeys(EVERY, (0, 0))
    clock.now -= 1
    charged = await each_of(EVERY, lambda way: site.ledger(teams[way].name, "allowance_tokens"))
    assert await each_of(EVERY, lambda way: teams[way].settled()) == charged == dict.fromkeys(EVERY, 10)


async def test_a_killed_server_leaves_nothing_reserved_and_its_batches_are_charged_once(tmp_path, upstream, clock):
    config, upstream.script = config_for(remote(upstream)), lambda _: [delta(" w"), HANG]
    config["clusters"][0]["concurrency"] = 32
    async with as_command(tmp_path, config) as site:
        team = await (await site.ready()).tenant()
        asking = asyncio.gather(*(ask(team, way) for way in EVERY), return_exceptions=True)
        await eventually(lambda: upstream.open == len(EVERY))
        assert await team.quota() == (0, 10 * len(EVERY))
        site.process.kill()
        await asking
    upstream.script, clock.now = words, time.time() + 60
    async with in_process(tmp_path, config, clock) as team.site:

        async def finished():
            return all(batch["status"] == "completed" for batch in (await team.ok("GET", "/v1/batches"))["data"])

        await eventually(finished)
        assert await team.settled() == await team.site.ledger(team.name) == 10 * (len(EVERY) - len(LIVE))
