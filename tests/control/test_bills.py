import asyncio
import os
import time
from decimal import Decimal

import pytest

from tests.support.batches import line, results, submit
from tests.support.site import as_command, config_for, eventually, in_process, remote
from tests.support.upstream import HANG

PRICED = {"shapes": [{"name": "default", "price_per_hour": "0.10", "multiplier": 3}]}
TEAM = {"tenants": [{"name": "team", "limits": {"units": 100}, "timezone": "Asia/Kolkata"}]}


def dedicated(model, **size):
    own = {"clusters": [{"name": "own", "model": "base", "tenant": "team", **size}]}
    return config_for(model) | PRICED | TEAM | own | {"endpoints": [{"name": "chat", "cluster": "own"}]}


async def has(site, replicas):
    async def reached():
        cluster = await site.operator.ok("GET", "/admin/clusters/own")
        return cluster["ready_replicas"] == cluster["replicas"] == replicas and not cluster["draining_replicas"]

    await eventually(reached)


async def lines(site, *columns, query=""):
    return [tuple(map(each.get, columns)) for each in (await site.operator.ok("GET", f"/admin/bill?{query}"))["data"]]


async def test_time_at_each_size_and_price_falls_in_the_tenants_own_months(tmp_path, upstream, clock):
    clock.set("2030-06-30T17:00Z")
    async with in_process(tmp_path, dedicated(remote(upstream)), clock) as site:
        for replicas, seconds in ((1, 1800), (2, 4800), (0, 9999), (1, 1)):
            await site.operator.ok("PATCH", "/admin/clusters/own", {"replicas": replicas})
            await has(site, replicas)
            clock.now += seconds
        await site.operator.ok("PATCH", "/admin/shapes/default", {"price_per_hour": "7"})
        clock.now += 3600
        assert await lines(site, "units", "quantity", "amount", query="month=2030-06") == [
            (3, "0.5", "0.15"),
            (6, "1", "0.6"),
        ]
        july = [(3, "0.0000833333"), (3, "21"), (6, "0.2")]
        assert await lines(site, "units", "amount", query="tenant=team&month=2030-07") == july


async def test_the_rest_of_a_commitment_is_charged_once_when_the_cluster_is_deleted(tmp_path, upstream, clock):
    config = dedicated(remote(upstream)) | {"endpoints": []}
    config["shapes"] = [PRICED["shapes"][0] | {"minimum_hours": 744}]
    async with in_process(tmp_path, config, clock) as site:
        await has(site, 1)
        clock.now += 36_000
        await site.operator.ok("PATCH", "/admin/shapes/default", {"minimum_hours": 9999})
        assert (await site.operator.call("PATCH", "/admin/clusters/own", {"replicas": 0})).status == 409
        await site.operator.ok("DELETE", "/admin/clusters/own")
    async with in_process(tmp_path, {}, clock) as site:
        assert await lines(site, "item", "amount") == [("default", "3"), ("default, rest of the commitment", "71.4")]


async def test_tokens_cost_what_they_did_when_they_were_used(site, upstream):
    team = await site.tenant(role="manager")
    prices = {"input": "0.1", "output": "0.3", "batch_output": "0.15", "cache_hit": "0.01"}
    await site.operator.ok("PATCH", "/admin/models/base", {"prices": prices})
    await site.set(cache={"mode": "standard"})
    for user in (team, team, await site.tenant()):
        await user.chat(max_tokens=100)
    await results(team, await submit(team, [line(0)]))
    await site.operator.ok("PATCH", "/admin/models/base", {"prices": None})
    bill = await team.ok("GET", "/admin/bill")
    assert {each["item"]: each["amount"] for each in bill["data"]} == {
        "base input": "0.0000007",
        "base output": "0.00003",
        "base batch input": "0.0000007",
        "base batch output": "0.0000015",
        "base cached input": "0.00000007",
        "base cached output": "0.000001",
    }
    assert bill["total"] == "0.00003397"


async def test_a_crash_bills_neither_the_downtime_nor_twice(tmp_path, upstream, clock):
    async with as_command(tmp_path, dedicated(remote(upstream))) as site:
        await has(site, 1)
        before = await eventually(lambda: lines(site, "quantity"))
        site.process.kill()
    clock.now = time.time() + 7200
    async with in_process(tmp_path, dedicated(remote(upstream)), clock) as site:
        await has(site, 1)
        month = f"month={time.strftime('%Y-%m', time.gmtime(time.time() + 19_800))}"
        assert await lines(site, "quantity", query=month) == before


async def test_the_time_that_the_host_is_suspended_is_not_billed(tmp_path, upstream, clock, monkeypatch):
    monkeypatch.setattr("submeter.control.timekeeper.slept_s", lambda: 0)
    async with in_process(tmp_path, dedicated(remote(upstream)), clock) as site:
        await has(site, 1)
        clock.now += 3600 + 1800
        monkeypatch.setattr("submeter.control.timekeeper.slept_s", lambda: 3600)
        assert await lines(site, "quantity") == [("0.5",)]


async def test_a_burst_with_rejections_and_then_silence_ends_at_the_minimum(tmp_path, upstream, clock):
    upstream.script = lambda _: [HANG]
    band = {"throughput": {"min": 100, "max": 300}, "concurrency": 1}
    async with in_process(tmp_path, dedicated(remote(upstream) | {"chunk_tokens_per_s": 100}, **band), clock) as site:
        team = await site.key("team")
        calls = [asyncio.create_task(team.chat()) for _ in range(300)]
        assert (await next(asyncio.as_completed(calls))).code == (429, "queue_full")
        await has(site, 3)
        for call in calls:
            call.cancel()
        await eventually(lambda: not upstream.open)

        async def shrunk():
            clock.now += 30
            return (await site.operator.ok("GET", "/admin/clusters/own"))["replicas"] == 1

        await eventually(shrunk)


async def test_a_batch_wakes_a_cluster_at_zero_and_a_restart_leaves_one_asleep(tmp_path, upstream, clock):
    config = dedicated(remote(upstream) | {"chunk_tokens_per_s": 1}, throughput={"max": 5})
    async with in_process(tmp_path, config, clock) as site:
        team = await site.key("team")
        assert len((await results(team, await submit(team, map(line, range(100)))))[0]) == 100
        await has(site, 1)

        async def asleep():
            clock.now += 30
            return (await site.operator.ok("GET", "/admin/clusters/own"))["state"] == "stopped"

        await eventually(asleep)
        clock.now += 1
    async with in_process(tmp_path, config, clock) as site:
        await asyncio.sleep(0.5)
        assert (await site.operator.ok("GET", "/admin/clusters/own"))["state"] == "stopped"


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores and Linux")
async def test_load_takes_real_replicas_up_and_down_and_the_bill_is_the_time_at_each_size(tmp_path, tiny, clock):
    """The clock moves only while the size stands still, so the time at each size is known exactly."""
    config = dedicated({"source": str(tiny), "chunk_tokens_per_s": 100}, throughput={"max": 200, "scale_down_s": 40})
    async with in_process(tmp_path, config, clock) as site:
        team, seconds = await site.key("team"), {0: 0, 1: 0, 2: 0}

        async def load(until, max_tokens):
            while (cluster := await site.operator.ok("GET", "/admin/clusters/own"))["replicas"] != until:
                clock.now += 5
                seconds[cluster["ready_replicas"]] += 5
                if max_tokens:
                    assert (await team.chat(max_tokens=max_tokens, ignore_eos=True)).status == 200
                await asyncio.sleep(0.3)
            await has(site, until)

        await has(site, 0)
        for size, max_tokens in ((1, 1), (2, 1000), (1, 1), (0, 0)):
            await load(size, max_tokens)
        rows = await lines(site, "units", "quantity")
        billed = {units // 3: round(Decimal(hours) * 3600) for units, hours in rows if units}
        assert billed == {1: seconds[1], 2: seconds[2]}


async def test_a_draining_replica_is_paid_for_and_a_band_starts_at_the_size_it_finds(tmp_path, tiny, clock):
    async with in_process(tmp_path, dedicated({"source": str(tiny), "chunk_tokens_per_s": 10**6}), clock) as site:
        await has(site, 1)
        assert (await site.operator.ok("PATCH", "/admin/clusters/own", {"throughput": {"max": 10**6}}))["replicas"] == 1
        async with site.operator.stream(max_tokens=15_000, ignore_eos=True):
            await site.operator.ok("PATCH", "/admin/clusters/own", {"throughput": None, "replicas": 0})
            clock.now += 360
        await has(site, 0)
        clock.now += 360
        assert await lines(site, "units", "quantity", query="tenant=team") == [(3, "0.1")]
