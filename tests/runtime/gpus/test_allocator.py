"""The local runtime under a reconciler. Built-in replicas are fakes, which start at once."""

import asyncio
import contextlib
import random
import secrets
from collections import Counter
from types import SimpleNamespace

import pytest

from submeter.core.status import Address, State
from tests.support.gpus import FACTS_BY_SOURCE
from tests.support.leader import Installation
from tests.support.site import eventually as wait_until


class FakeWorkers:
    def __init__(self, upstream_url):
        self._upstream_url, self.allocations = upstream_url, {}
        self.peak_gb = Counter()

    @contextlib.asynccontextmanager
    async def launch(self, model, allotment, gpus, printed):
        fields = {"secret": None, "model": model.name, "engine": "builtin", "concurrency": 1, "context_tokens": None}
        address = Address(id=secrets.token_hex(8), url=self._upstream_url, **fields)
        self.allocations[address.id] = gpus
        shares = [share for each in self.allocations.values() if each for share in each.shares]
        for gpu_id in {share.gpu_id for share in shares}:
            allocated_gb = sum(share.budget_gb for share in shares if share.gpu_id == gpu_id)
            self.peak_gb[gpu_id] = max(self.peak_gb[gpu_id], allocated_gb)
        try:
            await asyncio.sleep(0.02)
            yield SimpleNamespace(address=address, exited=asyncio.Event().wait, drain=lambda: asyncio.sleep(0))
        finally:
            del self.allocations[address.id]


class Scenario:
    """Each cluster has a model of the same name."""

    def __init__(self, leader, workers):
        self.leader, self.workers = leader, workers
        self.models, self.clusters, self.shape = {}, {}, {"name": "default", "gpus": 1}

    def set_cluster(self, name, source, replicas=1, tenant=None, type="hosting", **model):
        self.models[name] = {"name": name, "source": source, **model}
        self.clusters[name] = {"name": name, "model": name, "replicas": replicas, "tenant": tenant, "type": type}
        self.leader.configure(
            shapes=[self.shape],
            tenants=[{"name": "team"}],
            models=list(self.models.values()),
            clusters=list(self.clusters.values()),
        )

    async def wait_for_allocations(self, name):
        """Until the cluster has exactly its replicas, and all are ready."""

        def is_settled():
            status, count = self.leader.status(name), self.clusters[name]["replicas"]
            return status.count(State.READY) == len(status.replicas) == count and not status.draining

        await wait_until(is_settled)
        return [self.workers.allocations[address.id] for address in self.leader.status(name).ready]

    async def wait_for_reason(self, name, state=State.WAITING):
        await wait_until(lambda: self.leader.status(name).count(state))
        return self.leader.status(name).reason

    def count_fewest_ready(self, name):
        """Since the cluster was first fully ready."""
        counts = [status.count(State.READY) for seen_name, status in self.leader.seen if seen_name == name]
        return min(counts[counts.index(self.clusters[name]["replicas"]) :])


@pytest.fixture
async def start_scenario(cache_dir, fake_gpus, upstream):
    async def start(*gpus):
        fake_gpus.set_gpus(*gpus)
        installation, workers = Installation(cache_dir), FakeWorkers(upstream.url)
        installation.facts = {("builtin", "chat", source): facts for source, facts in FACTS_BY_SOURCE.items()}
        installation.workers.launch = workers.launch
        return Scenario(await stack.enter_async_context(installation.leader()), workers)

    async with contextlib.AsyncExitStack() as stack:
        yield start


async def test_a_replica_waits_for_foreign_memory_with_the_numbers(start_scenario, fake_gpus):
    scenario = await start_scenario({"total_gb": 24, "processes": {1: 20}})
    scenario.set_cluster("chat", "8b")
    reason = await scenario.wait_for_reason("chat")
    assert "needs 12.7 GiB, and GPU 0 has 4.0 of 24.0 GiB free (20.0 is used by other processes)" in reason
    fake_gpus.set_gpus(24)
    assert (await scenario.wait_for_allocations("chat"))[0].budget_gb > 20


async def test_the_device_setting_and_a_cpu_build_of_torch_are_respected(start_scenario, fake_gpus, monkeypatch):
    scenario = await start_scenario(80, 80)
    for device in ("cuda:1", "cpu", "cuda:2"):
        scenario.set_cluster(device.replace(":", ""), "135m", device=device)
    assert (await scenario.wait_for_allocations("cuda1"))[0].gpu_ids == ("1",)
    assert await scenario.wait_for_allocations("cpu") == [None]
    assert "the last GPU is `cuda:1`" in await scenario.wait_for_reason("cuda2", State.FAILED)
    fake_gpus.set_torch_version(monkeypatch, None)
    scenario.set_cluster("auto", "70b")
    assert await scenario.wait_for_allocations("auto") == [None]


async def test_gpus_of_unknown_size_are_shared_without_budgets(start_scenario):
    scenario = await start_scenario(None, None)
    scenario.set_cluster("chat", "70b", replicas=3)
    allocations = await scenario.wait_for_allocations("chat")
    assert sorted((*each.gpu_ids, each.budget_gb) for each in allocations) == [("0", 0), ("0", 0), ("1", 0)]


@pytest.mark.parametrize(
    ("gpu_count", "replicas", "expected_fewest_ready"), [(1, 1, 0), (2, 1, 1), (2, 2, 1), (3, 3, 2)]
)
async def test_a_rolling_replacement_keeps_its_budget(start_scenario, gpu_count, replicas, expected_fewest_ready):
    scenario = await start_scenario(*[80] * gpu_count)
    scenario.set_cluster("chat", "8b", replicas)
    before = await scenario.wait_for_allocations("chat")
    old_ids = {replica.id for replica in scenario.leader.status("chat").replicas}
    scenario.set_cluster("chat", "8b", replicas, prefix_reuse=False)
    after = await scenario.wait_for_allocations("chat")
    assert old_ids.isdisjoint(replica.id for replica in scenario.leader.status("chat").replicas)
    assert [each.budget_gb for each in after] == [each.budget_gb for each in before]
    assert scenario.count_fewest_ready("chat") == expected_fewest_ready


async def test_a_replacement_that_cannot_fit_leaves_the_old_replica_serving(start_scenario):
    scenario = await start_scenario(80)
    scenario.set_cluster("chat", "8b")
    await scenario.wait_for_allocations("chat")
    scenario.set_cluster("chat", "8b", gpu_memory_gb=100)
    assert "needs 100.0 GiB" in await scenario.wait_for_reason("chat")
    assert scenario.count_fewest_ready("chat") == 1


async def test_a_tuning_cluster_waits_until_the_operator_lowers_a_budget(start_scenario):
    scenario = await start_scenario(40)
    scenario.set_cluster("chat", "8b")
    await scenario.wait_for_allocations("chat")
    scenario.set_cluster("tuning", "8b", tenant="team", type="fine_tuning")
    reason = await scenario.wait_for_reason("tuning")
    assert "28.0 is allocated to `chat`" in reason and "`gpu_memory_gb`" in reason
    scenario.set_cluster("chat", "8b", gpu_memory_gb=20)
    await scenario.leader.ready("tuning")
    assert (await scenario.wait_for_allocations("chat"))[0].budget_gb == 20


async def test_only_a_unit_without_a_price_shares_a_gpu(start_scenario):
    scenario = await start_scenario(80)
    scenario.set_cluster("chat", "8b")
    (chat,) = await scenario.wait_for_allocations("chat")
    scenario.set_cluster("own", "8b", tenant="team")
    assert (await scenario.wait_for_allocations("own"))[0].budget_gb == pytest.approx(80 - chat.budget_gb)
    scenario.set_cluster("own", "8b", 0, tenant="team")
    scenario.shape["price_per_hour"] = 1
    scenario.set_cluster("own", "8b", tenant="team")
    await wait_until(lambda: "1 unshared GPU: GPU 0 is in use by `chat`" in scenario.leader.status("own").reason)
    assert scenario.count_fewest_ready("chat") == 1


async def test_the_operators_replicas_vacate_a_gpu_for_a_unit_without_downtime(start_scenario):
    scenario = await start_scenario(80, 80)
    scenario.set_cluster("chat", "135m", replicas=2)
    await scenario.wait_for_allocations("chat")
    scenario.shape["price_per_hour"] = 1
    scenario.set_cluster("own", "8b", tenant="team")
    (own,) = await scenario.wait_for_allocations("own")
    assert own.budget_gb == 80 and all(each.keys != own.keys for each in await scenario.wait_for_allocations("chat"))
    assert scenario.count_fewest_ready("chat") == 2


@pytest.mark.parametrize("seed", range(5))
async def test_random_edits_never_overcommit_a_gpu_and_never_deadlock(start_scenario, seed):
    scenario, generator = await start_scenario(40, 80), random.Random(seed)
    for _ in range(25):
        name = generator.choice(["a", "b", "own"])
        settings = {"prefix_reuse": generator.random() < 0.5, "gpu_memory_gb": generator.choice([None, None, 15, 70])}
        tenant = "team" if name == "own" else None
        scenario.set_cluster(name, generator.choice(["135m", "8b"]), generator.randrange(3), tenant, **settings)
        await asyncio.sleep(generator.choice([0, 0.01, 0.04]))
    for name in ("a", "b", "own"):
        scenario.set_cluster(name, "8b", tenant="team" if name == "own" else None, gpu_memory_gb=19)
    for name in ("a", "b", "own"):
        await scenario.wait_for_allocations(name)
    assert scenario.workers.peak_gb["0"] <= 40 + 1e-9 and scenario.workers.peak_gb["1"] <= 80 + 1e-9
