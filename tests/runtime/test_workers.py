"""What the server tells a built-in worker, and what it makes of the worker's `Ready`. A script plays the worker."""

import asyncio
import json
import sys

import msgspec
import pytest

from submeter.core.worker import WorkerSpec
from tests.support.site import config_for, eventually, in_process
from tests.support.upstream import words

FALLBACK_REASON = "The kernels in /opt/cache did not compile."
SCRIPT = """
import os, sys
with open(sys.argv[1], "a") as journal:
    print(os.environ["CUDA_VISIBLE_DEVICES"], input(), file=journal)
print(sys.argv[2], flush=True)
sys.stdin.read()
"""


@pytest.fixture
async def site(tmp_path, tiny, clock, upstream, fake_gpus, monkeypatch):
    def spawn(*command, **options):
        return create_subprocess(*(script if command[-1] == "serve" else command), **options)

    ready = {"type": "Ready", "port": upstream.port, "context_tokens": 512, "concurrency": 256}
    ready |= {"precision": "bfloat16", "fallback_reason": FALLBACK_REASON}
    script = sys.executable, "-c", SCRIPT, tmp_path / "journal", json.dumps(ready)
    create_subprocess = asyncio.create_subprocess_exec
    monkeypatch.setattr(asyncio, "create_subprocess_exec", spawn)
    fake_gpus.set_gpus(80, 80)
    model = {"source": str(tiny), "device": "cuda:1", "precision": "bfloat16", "kv_cache_tokens": 2**20}
    async with in_process(tmp_path, config_for(model), clock) as running:
        yield await running.ready()


async def test_a_worker_gets_its_budget_and_reports_its_precision_and_concurrency(site, tmp_path, upstream):
    visible_devices, spec = (tmp_path / "journal").read_text().split(maxsplit=1)
    spec = msgspec.json.decode(spec, type=WorkerSpec)
    assert (visible_devices, spec.device, spec.precision) == ("1", "cuda", "bfloat16")
    cache_gb = 2 * (2 * 2 * 2 * 24) * 2**20 / 2**30  # Bytes, then keys and values, layers, heads and head_dim.
    assert spec.gpu_memory_gb == pytest.approx((2 + cache_gb) / 0.92, abs=0.01)

    manager = await site.tenant(role="manager", limits={"units": 1})
    assert (await manager.ok("GET", "/v1/models/chat"))["precision"] == "bfloat16"
    await manager.ok("POST", "/admin/clusters", {"name": "own", "model": "base"})
    assert (await site.cluster_is("ready", "own"))["reason"] == f"1 of 1 replicas ready. {FALLBACK_REASON}"
    assert "slower fallback" in (await manager.ok("GET", "/admin/clusters/own"))["reason"]

    release = asyncio.Event()
    upstream.script = lambda body: [release, *words(body)]
    requests = asyncio.gather(*(manager.chat(max_tokens=1) for _ in range(300)))
    await eventually(lambda: upstream.open == 256)
    release.set()
    assert {answer.status for answer in await requests} == {200}
