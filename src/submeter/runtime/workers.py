"""The built-in engine's and the trainer's processes."""

import asyncio
import contextlib
import logging
import secrets
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from submeter.core.errors import InvalidRequest, ReplicaFailed
from submeter.core.records import Facts, Model, new_secret
from submeter.core.resources import Allotment
from submeter.core.status import Address
from submeter.core.worker import AdapterFacts, Failed, ModelFacts, Ready, WorkerSpec
from submeter.runtime import vllm
from submeter.runtime.gpus.resources import GpuAllocation, build_device_settings
from submeter.runtime.interface import Running
from submeter.runtime.log import Log
from submeter.runtime.machine import Machine

_TUNING = {
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GOMP_SPINCOUNT": "1000",  # Long enough to bridge two kernels, and short enough to yield a contested core.
    "NUMBA_THREADING_LAYER_PRIORITY": "omp tbb workqueue",
    # Each step frees and allocates the same activations, which glibc would otherwise hand back to the kernel.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

log = logging.getLogger(__name__)


@dataclass
class _Worker:
    process: Process
    address: Address

    async def exited(self) -> str:
        return f"A replica {await _ending(self.process)}."

    async def drain(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.terminate()
        await self.process.wait()


@dataclass
class Workers:
    cache_dir: Path
    environment: Mapping[str, str]
    machine: Machine

    async def describe(self, engine: str, kind: str, source: str) -> Facts | None:
        """Reads a model's config. What the built-in engine cannot run is refused, unless another is to run it."""
        try:
            async with self.spawn("engine", "describe", kind, source) as process:
                return Facts(**msgspec.structs.asdict(await _report(process, ModelFacts)))
        except InvalidRequest as refusal:
            if engine == "builtin":
                raise
            log.info("%s will have no custom models. %s", source, refusal.message)
            return None

    async def inspect(self, adapter: Path, model: Model) -> AdapterFacts:
        """Refuses an adapter that the engine cannot apply to the model."""
        async with self.spawn("engine", "inspect", str(adapter), model.source, model.revision or "") as process:
            facts = await _report(process, AdapterFacts, code="invalid_adapter", param=None)
        if model.engine == "vllm" and facts.method == "lora":
            vllm.check_adapter(adapter)
        return facts

    @contextlib.asynccontextmanager
    async def launch(
        self, model: Model, allotment: Allotment | None, gpus: GpuAllocation | None, printed: Log
    ) -> AsyncIterator[Running]:
        spec = WorkerSpec(
            source=model.source,
            kind=model.kind,
            revision=model.revision,
            secret=new_secret(),
            cache_dir=str(self.cache_dir),
            precision=model.precision,
            context_tokens=model.context_tokens,
            kv_cache_tokens=model.kv_cache_tokens,
            prefix_reuse=model.prefix_reuse,
            memory_gb=allotment.memory_gb if allotment else 0,
            **build_device_settings(model.device, gpus),
        )
        printed.hide(spec.secret)
        async with self.spawn("engine", "serve", allotment=allotment, gpus=gpus, printed=printed) as process:
            assert process.stdin
            process.stdin.write(msgspec.json.encode(spec) + b"\n")
            ready = await _report(process, Ready)
            address = Address(
                id=secrets.token_hex(8),
                url=f"http://127.0.0.1:{ready.port}/v1",
                secret=spec.secret,
                model=model.name,
                engine="builtin",
                concurrency=ready.concurrency,
                context_tokens=ready.context_tokens,
                precision=ready.precision,
                fallback_reason=ready.fallback_reason,
            )
            yield _Worker(process, address)

    @contextlib.asynccontextmanager
    async def spawn(
        self,
        package: str,
        *arguments: str,
        allotment: Allotment | None = None,
        gpus: GpuAllocation | None = None,
        printed: Log | None = None,
    ) -> AsyncIterator[Process]:
        command = [sys.executable, "-P", "-m", f"submeter.{package}", *arguments]
        environment = {
            **_TUNING,
            "NUMBA_NUM_THREADS": str(len((allotment or self.machine.whole).cores)),
            **self.environment,
            **self.machine.build_gpu_environment(gpus),
        }
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE if printed else None, env=environment
        )
        copying = asyncio.create_task(_copy(process.stderr, printed))
        try:
            with self.machine.confine(process.pid, allotment):
                yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            await copying


async def _copy(stream: asyncio.StreamReader | None, printed: Log | None) -> None:
    while stream and printed and (data := await stream.read(2**16)):
        printed.write(data)
        print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)


async def _report[Report: (AdapterFacts, ModelFacts, Ready)](
    process: Process, kind: type[Report], code: str = "model_not_loadable", param: str | None = "source"
) -> Report:
    assert process.stdout
    async for line in process.stdout:
        if line.startswith(b'{"type":'):  # A library may print too.
            report: Report | Failed = msgspec.json.decode(line, type=kind | Failed)
            if isinstance(report, Failed):
                raise InvalidRequest(report.reason, code=code, param=param)
            return report
    raise ReplicaFailed(f"The worker {await _ending(process)} while it loaded the model. It may lack memory.")


async def _ending(process: Process) -> str:
    status = await process.wait()
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
