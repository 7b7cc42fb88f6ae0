"""Whole servers on PostgreSQL, S3 and two Ray nodes, with real replicas."""

import asyncio
import contextlib
import time

import pytest

from tests.support.site import as_command, eventually
from tests.support.tuning import jsonl, pairs


@pytest.fixture
async def gateways(tmp_path, postgres, s3, ray, tiny):
    """The leader and a follower."""
    options = ["--database-url", postgres.fresh(), "--files-url", s3.fresh(), "--ray-address", ray.address]
    config = {
        "shapes": [{"name": "default", "cpus": 1, "memory_gb": 1, "price_per_hour": 3600}],
        "models": [{"name": "base", "source": str(tiny), "precision": "exact", "context_tokens": 512}],
        "tenants": [{"name": "team", "limits": {"units": 4}}],
    }
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(as_command(tmp_path / name, config, *options)) for name in "ab"]


async def host(site, replicas, model="base"):
    team = await site.key("team", role="manager")
    await team.ok("POST", "/admin/clusters", {"name": "own", "model": "base", "replicas": replicas})
    await team.ok("POST", "/admin/endpoints", {"name": "chat", "cluster": "own", "model": model})
    await has(site, "own", replicas)
    return team


async def has(site, cluster, count, unless_on=None):
    async def reached():
        listed = (await site.operator.ok("GET", f"/admin/replicas?cluster={cluster}"))["data"]
        ready = [each for each in listed if each["state"] == "ready" and each["machine"] != unless_on]
        return len(ready) == count and ready

    return await eventually(reached)


@contextlib.asynccontextmanager
async def traffic(user):
    """Gives the statuses of the answers so far."""
    statuses = []

    async def send():
        while True:
            statuses.append((await user.chat(max_tokens=1)).status)
            await asyncio.sleep(0.1)

    sending = asyncio.create_task(send())
    yield statuses
    count = len(statuses)
    await eventually(lambda: len(statuses) > count + 2)
    sending.cancel()


async def billed_s(user):
    return float((await user.ok("GET", "/admin/bill"))["total"])


async def test_when_the_leader_dies_replicas_keep_serving_and_no_time_is_billed_twice(gateways):
    (leader, follower), began = gateways, time.time()
    team = await host(follower, 1)
    before, serving_since = await has(follower, "own", 1), time.time()
    async with traffic(team) as statuses:
        await eventually(lambda: len(statuses) > 5)
        billed_before = await billed_s(team)
        leader.process.kill()
        killed_at = time.time()

        async def bills_again():
            return await billed_s(team) > billed_before + 2

        await eventually(bills_again)
    assert set(statuses) == {200}
    assert await has(follower, "own", 1) == before
    assert billed_before < await billed_s(team) <= billed_before + (time.time() - killed_at)
    assert killed_at - serving_since - 2 < billed_before < killed_at - began


async def test_when_a_node_dies_requests_move_the_replica_returns_and_training_resumes(gateways, ray):
    _, site = gateways
    team = await site.key("team", role="manager")
    await site.operator.ok("POST", "/admin/clusters", {"name": "pool", "model": "base", "replicas": 2})
    await site.operator.ok("POST", "/admin/endpoints", {"name": "chat", "cluster": "pool", "shared": True})
    file = await team.sdk.files.create(file=("train.jsonl", jsonl(pairs(40)).encode()), purpose="fine-tune")
    settings = {"n_epochs": 12, "batch_size": 2, "early_stopping_patience": 0}
    assert {each["machine"] for each in await has(site, "pool", 2)} == {"a", "b"}
    job = await team.ok(
        "POST", "/v1/fine_tuning/jobs", {"model": "base", "training_file": file.id, "hyperparameters": settings}
    )
    path = f"/v1/fine_tuning/jobs/{job['id']}"
    (trainer,) = await has(site, job["cluster"], 1)

    async def saved():
        return (await team.ok("GET", f"{path}/checkpoints"))["data"]

    async def finished():
        return (state := await team.ok("GET", path))["finished_at"] and state

    await eventually(saved)
    async with traffic(team) as statuses:
        await asyncio.to_thread(ray.kill, trainer["machine"])
        await has(site, "pool", 2, unless_on=trainer["machine"])
    assert set(statuses) == {200}
    job = await eventually(finished)
    events = (await team.ok("GET", f"{path}/events?limit=1000"))["data"]
    assert job["status"] == "succeeded" and any("resumes after step" in each["message"] for each in events)
    await team.ok("POST", "/admin/clusters", {"name": "own", "model": "base"})
    await team.ok("POST", "/admin/endpoints", {"name": "tuned", "cluster": "own", "model": job["fine_tuned_model"]})
    assert (await team.chat(pairs()[0]["prompt"], model="tuned", max_tokens=8)).status == 200
