"""What several gateways need of a runtime, as far as one machine shows it."""

import os
import sys
from pathlib import Path

import pytest
import safetensors.numpy

from submeter.core.adapter_cache import local_adapter
from submeter.core.errors import Unavailable
from submeter.core.records import Cluster, Model
from submeter.core.status import State
from submeter.core.tuning import Failed, TuningSpec
from submeter.core.worker import ADAPTER_FILES
from submeter.gateway.link import Link
from submeter.runtime.mirror import Mirror
from tests.support.adapters import random_adapter
from tests.support.leader import FACTS, Installation, said
from tests.support.models import tiny_model
from tests.support.services import free_ports
from tests.support.site import eventually, remote
from tests.support.tuning import pairs, spec_for


def adapter_at(folder):
    folder.mkdir(parents=True)
    for name in ADAPTER_FILES:
        (folder / name).write_text("{}")
    return folder.as_uri()


async def test_remote_replicas_are_adopted_at_their_scale_and_their_key_is_not_published(cache_dir, upstream):
    installation = Installation(cache_dir, ITS_KEY="sk-not-ours")
    model = {"name": "base", **remote(upstream), "api_key_env": "ITS_KEY", "chunk_tokens_per_s": 10}
    installation.configure(models=[model], clusters=[{"name": "pool", "model": "base", "throughput": {"max": 50}}])
    async with installation.leader() as first:
        first.reconciler.scale(installation.catalog.get(Cluster, "pool").id, 3)
        serving = await first.ready("pool", 3)
        first.die()
    assert b"sk-not-ours" not in installation.published
    async with installation.leader() as second:
        await eventually(lambda: len(second.reconciler.logs()) == 3)
        assert {status.replicas for _, status in second.seen} == {serving}
        assert second.status("pool").keyed(installation.environment).ready[0].secret == "sk-not-ours"


async def test_local_replicas_are_started_anew_and_drain_by_the_calls_of_all_gateways(cache_dir, stand_in):
    installation, pool = Installation(cache_dir), {"name": "pool", "model": "base"}
    models = [{"name": "base", "engine": "vllm", "source": "x", "command": stand_in.command}]
    installation.configure(models=models, clusters=[pool])
    async with installation.leader() as first:
        (old,) = await first.ready("pool")
        first.die()
    async with installation.leader() as second:
        assert not second.status("pool").ready
        (new,) = await second.ready("pool")
        assert new.id == old.id and "Running on" in second.reconciler.logs()[new.id]
        installation.pulse.calls = 1
        second.configure(models=models, clusters=[pool | {"replicas": 0}])
        assert await said(new.address, None) == "ww" and second.status("pool").retiring == (new,)
        installation.pulse.calls = 0
        await eventually(lambda: not second.status("pool").draining)


async def test_a_replica_that_keeps_failing_gives_up_its_cores_and_keeps_its_log(cache_dir, stand_in, monkeypatch):
    monkeypatch.setattr("submeter.control.replica.TRIES_IN_PLACE", 2)
    installation = Installation(cache_dir)
    commands = {"broken": [sys.executable, "-c", "exit('No weights')", "{port}"], "sound": stand_in.command}
    config = {
        "shapes": [{"name": "default", "cpus": len(installation.workers.machine.whole.cores)}],
        "tenants": [{"name": "team", "limits": {"units": 2}}],
        "models": [{"name": name, "engine": "vllm", "source": "x", "command": its} for name, its in commands.items()],
    }
    clusters = [{"name": name, "model": name, "tenant": "team"} for name in commands]
    installation.configure(**config, clusters=clusters[:1])
    async with installation.leader() as leader:
        (failed,) = await eventually(lambda: (now := leader.status("broken")).count(State.FAILED) and now.replicas)
        leader.configure(**config, clusters=clusters)
        await leader.ready("sound")
        await eventually(lambda: leader.status("broken").state is State.WAITING)
        assert "No weights" in leader.reconciler.logs()[failed.id]
        leader.configure(**config, clusters=clusters[:1])
        await eventually(lambda: leader.status("broken").state is State.FAILED)


async def test_vllm_gets_a_copy_of_an_adapter_and_again_if_another_gateway_unloads_it(cache_dir, stand_in, tmp_path):
    installation, url = Installation(cache_dir), adapter_at(tmp_path / "file-a")
    installation.configure(models=[{"name": "base", "engine": "vllm", "source": "x", "command": stand_in.command}])
    model = installation.catalog.get(Model, "base").model_copy(update={"facts": FACTS})
    async with (
        installation.leader() as leader,
        leader.runtime.hold("one", model, None, print) as berth,
        berth.launch() as running,
    ):
        link = Link(address := running.address)
        for _ in range(2):
            assert await said(address, url, link) == "ww"
            unload = f"{address.url}/unload_lora_adapter"
            (await leader.session.post(unload, json={"lora_name": "file-a"}, headers=address.headers)).close()
        await link.close()
    first, second = stand_in.told("load_lora_adapter")
    assert first == second and Path(first["lora_path"]).is_relative_to(cache_dir)


async def test_the_built_in_engine_fetches_an_adapter_and_training_says_if_its_home_is_unseen(cache_dir, tmp_path):
    random_adapter(tiny_model(tmp_path), adapter := tmp_path / "adapter", "t-few")
    installation = Installation(cache_dir)
    installation.configure(models=[{"name": "base", "source": str(tmp_path)}])
    model = installation.catalog.get(Model, "base")
    async with installation.leader() as leader, leader.runtime.hold("one", model, None, print) as berth:
        async with berth.launch() as running:
            assert await said(running.address, adapter.as_uri()) == await said(running.address, str(adapter))
        (event,) = [each async for each in berth.train(TuningSpec(source="", data="", work_dir=""), "/no/such/job")]
        assert isinstance(event, Failed) and "cannot see /no/such/job" in event.reason


def test_the_longest_unused_copies_of_adapters_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr("submeter.core.adapter_cache.MAX_BYTES", 8)
    a, b, c = (local_adapter(adapter_at(tmp_path / name), tmp_path) for name in "abc")
    for used, copy in enumerate((b, a, c)):
        os.utime(copy, (used, used))
    assert local_adapter((tmp_path / "a").as_uri(), tmp_path) == a
    assert [copy.exists() for copy in (a, b, c)] == [True, False, True]


@pytest.mark.parametrize("saved", [1, 2])
def test_a_checkpoint_that_may_be_half_uploaded_is_not_resumed_from(tmp_path, saved):
    for step in (1, 2):
        adapter_at(tmp_path / "home" / "work" / f"step-{step}")
    (tmp_path / "home" / "data.jsonl").touch()
    safetensors.numpy.save_file({}, tmp_path / "home/work/state.safetensors", {"progress": f'{{"step": {saved}}}'})
    (copy := tmp_path / "copy").mkdir()
    Mirror((tmp_path / "home").as_uri(), copy).download()
    assert len(list(copy.glob("work/step-*/*"))) == 2 * saved


async def test_an_outage_of_the_bucket_is_no_fault_of_a_job(cache_dir, tmp_path, monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}
    where = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_ports(1)[0]}", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (keys | where).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    installation = Installation(cache_dir)
    installation.configure(models=[{"name": "base", "engine": "command", "source": "x", "command": ["true", "{port}"]}])
    model = installation.catalog.get(Model, "base")
    async with installation.leader() as leader, leader.runtime.hold("gym", model, None, print) as berth:
        with pytest.raises(Unavailable, match="file store"):
            await anext(berth.train(spec_for(tmp_path, tmp_path, pairs()), "s3://bucket/job"))
