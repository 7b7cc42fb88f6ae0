"""Two gateways on one PostgreSQL and one bucket."""

import asyncio
import contextlib
import itertools
import signal
import time

import pytest

from submeter.core.errors import Conflict
from tests.support.batches import line, reaches, results, submit
from tests.support.site import User, as_command, config_for, eventually, in_process, remote
from tests.support.upstream import HANG, says, words


@pytest.fixture
def shared(postgres, s3):
    return {"SUBMETER_DATABASE_URL": postgres.fresh(), "SUBMETER_FILES_URL": s3.fresh()}


@pytest.fixture
async def pair(tmp_path, upstream, clock, shared):
    """The leader and a follower."""
    config = config_for(remote(upstream) | {"chunk_tokens_per_s": 100})
    async with (
        in_process(tmp_path / "a", config, clock, **shared) as first,
        in_process(tmp_path / "b", config, clock, **shared) as second,
    ):
        yield await first.ready(), await second.ready()


async def team_on(sites, **fields):
    team = await sites[0].tenant("team", role="manager", **fields)
    return [User(site, team.key) for site in sites]


async def test_two_hundred_requests_never_pass_the_allowance(pair, upstream):
    users, gate = await team_on(pair, daily_tokens=1000), asyncio.Event()
    upstream.script = lambda body: [gate, *words(body)]
    calls = [asyncio.create_task(users[number % 2].chat(max_tokens=40)) for number in range(200)]
    await eventually(lambda: sum(call.done() for call in calls) + upstream.open == 200)
    assert upstream.open == 25
    gate.set()
    assert sorted(answer.status for answer in await asyncio.gather(*calls)) == [200] * 25 + [429] * 175
    assert [await user.quota() for user in users] == [(1000, 0)] * 2
    assert await pair[1].ledger("team") == 1000


async def test_an_edit_holds_everywhere_once_it_is_answered(pair):
    for here, there in (pair, pair[::-1]):
        team = await here.tenant()
        elsewhere = User(there, team.key)
        assert (await elsewhere.chat(team.name)).status == 200
        await here.set(keywords=team.name)
        assert (await elsewhere.chat(team.name)).code == (400, "keywords_filter_violation_error")
        await here.operator.ok("DELETE", f"/admin/tenants/{team.name}")
        assert (await elsewhere.chat()).status == 401


async def test_rival_edits_cannot_pass_a_limit(pair):
    users = await team_on(pair, limits={"units": 3})
    made = [users[n % 2].call("POST", "/admin/clusters", {"name": f"own-{n}", "model": "base"}) for n in range(10)]
    assert sorted(answer.status for answer in await asyncio.gather(*made)) == [200] * 3 + [403] * 7


async def test_the_cache_is_shared_and_a_purge_reaches_every_memory(pair):
    await pair[0].set(cache={"mode": "standard"})
    first, second = await team_on(pair)
    assert [(await user.chat("a\0b")).headers["x-cache"] for user in (first, second, second)] == ["MISS", "HIT", "HIT"]
    assert await first.ok("DELETE", "/admin/tenants/team/cache") == {"deleted": 1}
    assert (await second.chat("a\0b")).headers["x-cache"] == "MISS"


async def test_a_conversation_takes_one_turn_at_a_time_on_any_gateway(pair, upstream):
    await pair[0].set(cache={"mode": "standard", "conversational": True})
    first, second = await team_on(pair)
    name, gate = (await first.sdk.conversations.create()).id, asyncio.Event()
    upstream.script = lambda body: [gate, *says("Noted")(body)]
    turn = asyncio.create_task(first.chat("One", conversation=name))
    await eventually(lambda: upstream.open)
    assert (await second.chat("Rival", conversation=name)).status == 409
    gate.set()
    assert (await turn).status == (await second.chat("Two", conversation=name)).status == 200
    assert [message["content"] for message in upstream.bodies[-1]["messages"]] == ["One", "Noted", "Two"]


async def test_requests_per_minute_count_on_all_gateways(pair):
    first, second = await team_on(pair, requests_per_minute=10)
    for _ in range(10):
        assert (await first.chat(max_tokens=1)).status == 200
    await pair[0].tenant()  # Its answer shows that the gateways have heard from each other.
    await pair[1].tenant()
    assert (await second.chat()).code == (429, "rate_limit_exceeded")


async def test_a_followers_demand_wakes_and_grows_a_cluster_and_shows_in_its_bill(pair, upstream, clock):
    _, team = await team_on(pair, limits={"units": 3})
    await team.ok("POST", "/admin/clusters", {"name": "own", "model": "base", "throughput": {"min": 0, "max": 300}})
    await team.ok("POST", "/admin/endpoints", {"name": "mine", "cluster": "own"})
    assert (await team.chat(model="mine", max_tokens=1)).status == 200
    upstream.script = lambda _: [HANG]
    flood = [asyncio.create_task(team.chat("word " * 4000, model="mine", max_tokens=200)) for _ in range(20)]

    async def grown():
        clock.now += 0.2
        return (await team.ok("GET", "/admin/clusters/own"))["ready_replicas"] == 3

    await eventually(grown)
    clock.now += 18
    assert {each["units"]: each["quantity"] for each in (await team.ok("GET", "/admin/bill"))["data"]}[3] >= "0.005"

    async def charted():
        return any(
            point["demand_tokens_per_s"] > 300 for point in (await team.ok("GET", "/admin/clusters/own/demand"))["data"]
        )

    await eventually(charted)
    for call in flood:
        call.cancel()


async def test_a_batch_is_cancelled_from_another_gateway(pair, upstream):
    first, second = await team_on(pair)
    upstream.script = lambda body: [HANG] if body["messages"][0]["content"] == "Slow" else words(body)
    batch = await submit(first, [line("a\0"), line("b", "Slow")])
    await reaches(second, batch, lambda state: state["request_counts"]["completed"])
    await second.sdk.batches.cancel(batch.id)
    good, bad = await results(first, batch, "cancelled")
    assert [each["custom_id"] for each in good + bad] == ["a\0", "b"]
    await eventually(lambda: not upstream.open)


async def test_a_restart_of_postgresql_gives_clear_refusals_and_loses_nothing(pair, upstream, postgres):
    users, gate = await team_on(pair), asyncio.Event()
    assert [(await user.chat(max_tokens=10)).status for user in users] == [200, 200]
    upstream.script = lambda body: [gate, *words(body)]
    under_way = asyncio.create_task(users[1].chat(max_tokens=5))
    await eventually(lambda: upstream.open)
    await asyncio.to_thread(postgres.stop)
    try:
        gate.set()
        refusals = [await under_way, *[await user.chat() for user in users], await users[0].call("GET", "/v1/files")]
        assert {(each.code, each.headers["x-should-retry"]) for each in refusals} == {
            ((503, "store_unavailable"), "true")
        }

        async def unready():
            return (await pair[1].stranger.call("GET", "/ready?models=false")).status == 503

        await eventually(unready)
        assert (await users[1].call("GET", "/v1/models")).status == 503  # A key may have been revoked meanwhile.
    finally:
        await asyncio.to_thread(postgres.start)
    for user in users:

        async def served(user=user):
            return (await user.chat(max_tokens=1)).status == 200

        await eventually(served)
    assert await users[0].settled() == await pair[1].ledger("team") == 27
    assert len(upstream.bodies) == 5


async def test_a_dead_gateways_batch_is_finished_once_by_another(tmp_path, upstream, shared):
    options = ["--database-url", shared["SUBMETER_DATABASE_URL"], "--files-url", shared["SUBMETER_FILES_URL"]]
    config, count = config_for(remote(upstream)), itertools.count()
    upstream.script = lambda body: words(body) if next(count) < 100 else [HANG]
    async with (
        as_command(tmp_path / "a", config, *options) as first,
        as_command(tmp_path / "b", config, *options) as second,
    ):
        doomed, team = await team_on([await first.ready(), second])
        batch = await submit(doomed, [line(number) for number in range(300)])
        await reaches(team, batch, lambda state: state["request_counts"]["completed"] == 100)
        first.process.kill()
        upstream.script = words
        good, bad = await results(team, batch)
        assert ([each["custom_id"] for each in good], bad) == (list(map(str, range(300))), [])
        assert await second.ledger("team") == 3000
        assert [each["leader"] for each in (await second.operator.ok("GET", "/admin/gateways"))["data"]] == [True]


async def test_files_must_be_those_of_the_database(tmp_path, clock, shared, postgres, s3):
    async def start(name, **changed):
        return await stack.enter_async_context(in_process(tmp_path / name, {}, clock, **shared | changed))

    async with contextlib.AsyncExitStack() as stack:
        await start("a")
        with pytest.raises(Conflict, match="same --files-url"):
            await start("b", SUBMETER_FILES_URL=s3.fresh())
        with pytest.raises(Conflict, match="files of another database"):
            await start("c", SUBMETER_DATABASE_URL=postgres.fresh())


async def test_gateways_that_start_at_once_agree_on_one_file_store(tmp_path, clock, shared, postgres):
    async def start(name, environment):
        return await stack.enter_async_context(in_process(tmp_path / name, {}, clock, **environment))

    async with contextlib.AsyncExitStack() as stack:
        await asyncio.gather(start("a", shared), start("b", shared))
        apart = {"SUBMETER_DATABASE_URL": postgres.fresh()}
        outcomes = await asyncio.gather(start("c", apart), start("d", apart), return_exceptions=True)
        assert sorted(isinstance(each, Conflict) for each in outcomes) == [False, True]


async def test_a_leader_that_thaws_follows_and_keeps_what_was_made_meanwhile(tmp_path, upstream, shared):
    options = ["--database-url", shared["SUBMETER_DATABASE_URL"], "--files-url", shared["SUBMETER_FILES_URL"]]
    config, began = (
        config_for(remote(upstream)) | {"shapes": [{"name": "default", "price_per_hour": 3600}]},
        time.time(),
    )
    async with as_command(tmp_path / "a", config, *options) as frozen:
        payer = await frozen.tenant(role="manager", limits={"units": 1})
        await payer.ok("POST", "/admin/clusters", {"name": "own", "model": "base"})
        async with as_command(tmp_path / "b", config, *options) as other:
            frozen.process.send_signal(signal.SIGSTOP)
            try:

                async def replaced():
                    return len((await other.operator.ok("GET", "/admin/gateways"))["data"]) == 1

                await eventually(replaced)
                team, upstream.script = await other.tenant(), lambda _: [HANG]
                batch = await submit(team, [line(0)])
                await eventually(lambda: upstream.open)
                other.process.terminate()
                await other.process.wait()
            finally:
                upstream.script = words
                frozen.process.send_signal(signal.SIGCONT)
        team.site = frozen
        assert len((await results(team, batch))[0]) == 1
        assert 0 < float((await payer.ok("GET", "/admin/bill"))["total"]) < time.time() - began - 6


async def test_a_gateway_stops_during_an_outage(tmp_path, upstream, clock, shared, postgres):
    upstream.script = lambda _: [HANG]
    try:
        async with in_process(tmp_path, config_for(remote(upstream)), clock, **shared) as site:
            batch = await submit(team := await site.tenant(), [line(0)])
            await eventually(lambda: upstream.open)
            await asyncio.to_thread(postgres.stop)
    finally:
        await asyncio.to_thread(postgres.start)
    upstream.script = words
    async with in_process(tmp_path, config_for(remote(upstream)), clock, **shared) as team.site:
        assert len((await results(team, batch))[0]) == 1
