import asyncio
import contextlib
import shutil
import time

import aiohttp
import psutil
import pytest

from tests.support.site import as_command, config_for, eventually, in_process, remote
from tests.support.upstream import HANG, delta, words

LONG = {"max_tokens": 15_000, "ignore_eos": True}


@pytest.fixture
async def site(tmp_path, tiny):
    async with as_command(tmp_path, config_for({"source": str(tiny)})) as running:
        yield await running.ready()


@pytest.fixture(scope="module")
async def unharmed(tmp_path_factory, tiny):
    """For the tests that leave it as they found it."""
    async with as_command(tmp_path_factory.mktemp("unharmed"), config_for({"source": str(tiny)})) as running:
        yield await running.ready()


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("fate", ["kill", "suspend"])
async def test_a_dead_or_frozen_replica_is_replaced(site, fate):
    team, (worker,) = await site.tenant(), site.workers()
    async with team.stream(**LONG) as under_way:
        await under_way.content.readline()
        getattr(worker, fate)()
        moved = asyncio.create_task(team.chat(max_tokens=3, ignore_eos=True))
        await site.cluster_is("unready" if fate == "suspend" else "lost")
        assert (await site.stranger.call("GET", "/ready")).status == 503
        assert "replica_lost" in await under_way.text()
    assert (await moved).status == 200
    assert gone(worker) and len(site.workers()) == 1
    assert await team.settled() == await site.ledger(team.name)


@pytest.mark.parametrize("signal", ["kill", "terminate"])
async def test_workers_end_with_the_server_even_if_frozen(site, signal):
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"replicas": 2})

    async def both_ready():
        return (await site.cluster_is("ready"))["ready_replicas"] == 2

    await eventually(both_ready)
    workers = site.workers()
    workers[0].suspend()
    getattr(site.process, signal)()
    assert await eventually(lambda: all(map(gone, workers)))


async def test_a_retired_replica_finishes_its_reply(site):
    async with (await site.tenant()).stream(max_tokens=2000, ignore_eos=True) as under_way:
        await under_way.content.readline()
        await site.operator.ok("PATCH", "/admin/clusters/pool", {"replicas": 0})
        assert (await under_way.text()).endswith("[DONE]\n\n")
    await eventually(lambda: not site.workers())
    assert (await site.operator.chat()).code == (503, "model_unavailable")


async def test_the_default_length_gives_way_to_the_context(unharmed):
    sdk = (await unharmed.tenant()).sdk
    result = await sdk.completions.create(model="chat", prompt=[5] * 16_381, extra_body={"ignore_eos": True})
    assert (result.usage.completion_tokens, result.choices[0].finish_reason) == (3, "length")


async def test_a_worker_answers_only_its_server(unharmed):
    (port,) = [c.laddr.port for c in unharmed.workers()[0].net_connections() if c.status == psutil.CONN_LISTEN]
    async with unharmed.http.post(
        f"http://127.0.0.1:{port}/v1/completions", json={"model": "x", "prompt": "a"}
    ) as response:
        assert response.status == 401


async def test_a_model_that_will_not_load_says_why_and_is_tried_again(tmp_path, tiny, clock):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    async with in_process(tmp_path, config_for({"source": str(folder)}), clock) as site:
        assert "no model.safetensors" in (await site.cluster_is("failed"))["reason"]
        shutil.copytree(tiny, folder, dirs_exist_ok=True)
        await site.cluster_is("ready again")


async def test_kill_9_under_load_loses_no_acknowledged_usage(tmp_path, upstream, clock):
    upstream.script = lambda body: [delta("a"), HANG] if body["max_tokens"] == 99 else words(body)
    config, acknowledged = config_for(remote(upstream)), []

    async def client(max_tokens):
        with contextlib.suppress(aiohttp.ClientError):
            while True:
                acknowledged.append((await team.chat(max_tokens=max_tokens))["usage"]["completion_tokens"])

    async with as_command(tmp_path, config) as site:
        team = await site.tenant()
        clients = asyncio.gather(client(99), *(client(3) for _ in range(20)))
        await eventually(lambda: len(acknowledged) > 300)
        site.process.kill()
        await clients
    clock.now = time.time()
    async with in_process(tmp_path, config, clock) as team.site:
        assert sum(acknowledged) <= await team.site.ledger(team.name) <= sum(acknowledged) + 20 * 3
        clock.now += 20
        assert (await team.quota())[1] == 0


async def test_an_edit_that_will_not_load_leaves_the_old_replica_serving(site):
    await site.operator.ok("PATCH", "/admin/models/base", {"device": "cuda:99"})

    async def reported():
        return "cuda:99" in (await site.operator.ok("GET", "/admin/clusters/pool"))["reason"]

    await eventually(reported)
    assert (await site.operator.chat(max_tokens=1)).status == 200


async def test_a_replica_that_freezes_while_it_drains_is_ended(site):
    async with (await site.tenant()).stream(**LONG) as under_way:
        await under_way.content.readline()
        site.workers()[0].suspend()
        await site.operator.ok("PATCH", "/admin/clusters/pool", {"replicas": 0})
        assert "replica_lost" in await under_way.text()
