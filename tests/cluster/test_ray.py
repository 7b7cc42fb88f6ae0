"""The Ray runtime, under a reconciler. A stand-in plays the engine wherever a real one would add only time."""

from pathlib import Path

import psutil
import pytest

from submeter.core.errors import SubmeterError
from submeter.core.records import Model
from submeter.core.status import State
from submeter.core.worker import ADAPTER_FILES
from tests.support.gpus import FACTS_BY_SOURCE, FakeGpus
from tests.support.journal import StandIn
from tests.support.leader import FACTS, Installation, said
from tests.support.services import free_ports
from tests.support.site import eventually


@pytest.fixture
def installation(ray, cache_dir):
    return Installation(cache_dir, ray.address)


@pytest.fixture
def stand_in(tmp_path):
    return StandIn(tmp_path)


@pytest.fixture
def config(stand_in):
    words = ["env", f"JOURNAL={stand_in.journal}", *stand_in.command, "--host", "{host}", "--port", "{port}"]
    command = [*words, "--served-model-name", "{name}"]
    model = {"name": "base", "engine": "command", "source": "x", "command": command, "api_key_env": "VLLM_API_KEY"}
    return {"models": [model], "tenants": [{"name": "team"}]}


def chat(session, address, secret=None, **fields):
    headers = {"Authorization": f"Bearer {secret or address.secret}"}
    return session.post(f"{address.url}/chat/completions", json={"model": "base", **fields}, headers=headers)


async def test_a_gateway_that_cannot_join_says_why(ray, cache_dir):
    for message, address, environment in [
        ("RAY_AUTH_MODE=token", ray.address, {"RAY_AUTH_MODE": ""}),
        ("HOST:PORT", "auto", {}),
        ("does not answer at", f"127.0.0.1:{free_ports(1)[0]}", {}),
        ("(?i)Ray says: .*token", ray.address, {"RAY_AUTH_TOKEN": "another"}),
    ]:
        with pytest.raises(SubmeterError, match=message):
            async with Installation(cache_dir, address, **environment).leader():
                pass


async def test_replicas_are_placed_by_their_shape_and_answer_only_with_their_secret(installation, config, stand_in):
    config["shapes"] = [{"name": "default", "memory_gb": 5}]
    pool, own = {"name": "pool", "model": "base"}, {"name": "own", "model": "base", "tenant": "team"}
    async with installation.leader() as leader:
        assert await leader.runtime.default_shape() == {"cpus": 1, "gpus": 0, "memory_gb": 4}
        leader.configure(**config, clusters=[pool])
        (floating,) = await leader.ready("pool")
        leader.configure(**config, clusters=[pool, own])
        (first,) = await leader.ready("own")
        shared, dedicated = stand_in.told("start")
        engine = psutil.Process(shared["pids"][0])
        await eventually(lambda: engine.cpu_affinity() == (shared["cores"][:-1] or shared["cores"]))
        assert dedicated["cores"] == shared["cores"][-1:] and "RAY_AUTH_TOKEN" not in dedicated["environment"]

        async with chat(leader.session, floating.address, first.address.secret) as refused:
            assert refused.status == 401 and "This is a replica" in await refused.text()
        async with chat(leader.session, floating.address, user="held") as under_way:
            await under_way.content.readline()
            before = {each.raddr for each in engine.net_connections()}
        await eventually(lambda: before - {each.raddr for each in engine.net_connections()})

        gym = {"name": "gym", "model": "base", "tenant": "team", "type": "fine_tuning"}
        leader.configure(**config, clusters=[own, gym])
        assert {first.machine, (await leader.ready("gym"))[0].machine} == {"a", "b"}
        leader.configure(**config, clusters=[own, gym, gym | {"name": "late"}])
        await eventually(lambda: leader.status("late").state is State.WAITING)
        assert "GB of memory: 5 needed, 3 free" in leader.status("late").reason
        free = {each.name: (each.free_cpus, each.free_memory_gb) for each in await leader.runtime.machines()}
        assert free["a"] == free["b"] == (1, 3)
        leader.configure(**config, clusters=[gym, gym | {"name": "late"}])
        assert (await leader.ready("late"))[0].machine == first.machine
        assert await stand_in.gone(0) and await stand_in.gone(1)


async def test_a_berth_that_no_leader_contacts_ends_itself(installation, config, stand_in, monkeypatch):
    monkeypatch.setattr("submeter.runtime.ray.runtime.ORPHANED_AFTER_S", 2.5)
    installation.configure(**config, clusters=[{"name": "pool", "model": "base"}])
    async with installation.leader() as leader:
        await leader.ready("pool")
        leader.die()
    assert await stand_in.gone()


async def test_an_adapter_in_s3_is_fetched_where_the_replica_runs(installation, stand_in, s3):
    command = ["env", f"JOURNAL={stand_in.journal}", *stand_in.command]
    installation.configure(models=[{"name": "base", "engine": "vllm", "source": "x", "command": command}])
    model = installation.catalog.get(Model, "base").model_copy(update={"facts": FACTS})
    folder = s3.fresh()
    s3.files.pipe({f"{folder}/{name}": name.encode() for name in ADAPTER_FILES})
    async with (
        installation.leader() as leader,
        leader.runtime.hold("one", model, None, print) as berth,
        berth.launch() as running,
    ):
        assert await said(running.address, folder) == "ww"
        with pytest.raises(SubmeterError, match="could not load"):
            await said(running.address, s3.fresh())
    (load,) = stand_in.told("load_lora_adapter")
    assert [Path(load["lora_path"], name).read_text() for name in ADAPTER_FILES] == list(ADAPTER_FILES)


async def test_replicas_outlive_their_leader_and_its_driver(installation, config, stand_in):
    pool = {"name": "pool", "model": "base", "replicas": 2}
    installation.configure(**config, clusters=[pool])
    async with installation.leader() as first:
        serving = await first.ready("pool", 2)
        assert {replica.machine for replica in serving} == {"a", "b"}
        first.configure(**config, clusters=[pool, {"name": "old", "model": "base"}])
        (retired,) = await first.ready("old")
        installation.pulse.calls = 1
        first.configure(**config, clusters=[pool])
        first.die()

    async with installation.leader() as second:
        await second.runtime.keep_only(second.reconciler.names)
        async with chat(second.session, retired.address, max_tokens=4, user="held") as under_way:
            (driver,) = [
                each for each in psutil.Process().children() if f"submeter-{installation.id}" in each.cmdline()
            ]
            driver.kill()
            installation.pulse.calls = 0
            await second.runtime.machines()
            stand_in.release()
            assert (await under_way.text()).endswith("[DONE]\n\n")
        assert await stand_in.gone(2)
        assert {status.replicas for _, status in second.seen} == {serving} and len(stand_in.told("start")) == 3
        assert all("Running on" in second.reconciler.logs()[replica.id] for replica in serving)
        second.die()

    installation.published = b"{}"
    installation.configure(**config)
    async with installation.leader() as third:
        await third.runtime.keep_only(third.reconciler.names)
        assert all([await stand_in.gone(start) for start in range(2)])


async def test_gpu_requests_match_budgets_and_survive_a_new_leader(installation, ray, stand_in, tmp_path):
    def configure(target, *cluster_names):
        clusters = [{"name": name, "model": name.partition("-")[0]} for name in cluster_names]
        clusters = [each | {"tenant": "team"} if each["name"].endswith("own") else each for each in clusters]
        shapes = [{"name": "default", "gpus": 1}]
        target.configure(models=models, clusters=clusters, shapes=shapes, tenants=[{"name": "team"}])

    def list_utilizations():
        starts = stand_in.told("start")
        return [
            (each["environment"]["CUDA_VISIBLE_DEVICES"], each["options"]["gpu_memory_utilization"]) for each in starts
        ]

    async def read_free_gpus(leader):
        return next(machine.free_gpus for machine in await leader.runtime.machines() if machine.name == "gpu")

    (fake_gpus := FakeGpus(tmp_path)).set_gpus(80, 80)
    vllm = {"engine": "vllm", "source": "135m", "command": ["env", f"JOURNAL={stand_in.journal}", *stand_in.command]}
    models = [vllm | {"name": "small"}, vllm | {"name": "fixed", "gpu_memory_gb": 40.5}]
    installation.facts = {("vllm", "chat", "135m"): FACTS_BY_SOURCE["135m"]}
    with ray.run_gpu_node("gpu", 2, fake_gpus.environment):
        configure(installation, "small-1", "small-2")
        async with installation.leader() as first:
            assert [gpu.total_gb for gpu in await first.runtime.list_gpus()] == [80, 80]
            await first.ready("small-1"), await first.ready("small-2")
            assert sorted(list_utilizations()) == [("0", "0.693"), ("1", "0.693")]
            assert await read_free_gpus(first) == pytest.approx(0.6, abs=0.001)
            first.die()

        async with installation.leader() as second:
            configure(second, "small-1", "small-2", "fixed")
            await eventually(lambda: "needs 40.5 GiB, and GPU 0 has 24.0" in second.status("fixed").reason)
            configure(second, "small-1", "fixed")
            await second.ready("fixed")
            configure(second, "small-1", "fixed", "small-own")
            await second.ready("small-own")
            fixed, own = list_utilizations()[2:]
            assert fixed[1] == "0.5" and own == (fixed[0], "0.487")
            assert await read_free_gpus(second) == pytest.approx(0.3, abs=0.001)

    async def is_node_dead():
        return not any(machine.alive and machine.gpus for machine in await third.runtime.machines())

    installation.published = b"{}"
    configure(installation)
    async with installation.leader() as third:
        await eventually(is_node_dead)  # Later tests must find no GPU.
