"""Replicas and training as child processes of this one."""

import asyncio
import contextlib
import platform
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import aiohttp
import msgspec

from submeter.core.errors import ReplicaFailed
from submeter.core.records import Model
from submeter.core.resources import Allotment, Need
from submeter.core.status import MachineStatus, ReplicaStatus
from submeter.core.tuning import Checked, Event, TuningSpec
from submeter.runtime import training
from submeter.runtime.door import Door
from submeter.runtime.gpus.allocator import GpuAllocator
from submeter.runtime.gpus.estimates import build_gpu_request
from submeter.runtime.gpus.resources import Gpu, GpuAllocation, GpuLease, GpuRequest
from submeter.runtime.gpus.start_lock import lock_gpus_for_start
from submeter.runtime.health import Checks
from submeter.runtime.interface import Berth, Running
from submeter.runtime.log import Log
from submeter.runtime.machine import shortfall, unit_shape
from submeter.runtime.managed import Engines
from submeter.runtime.recipe import HOST
from submeter.runtime.remote import Remotes
from submeter.runtime.workers import Workers


@dataclass
class LocalBerth:
    workers: Workers
    engines: Engines
    model: Model
    allotment: Allotment | None
    gpus: GpuAllocation | None
    printed: Log
    machine: str

    @property
    def log(self) -> str:
        return self.printed.tail

    @contextlib.asynccontextmanager
    async def launch(self) -> AsyncIterator[Running]:
        launcher = self.engines if self.model.managed else self.workers
        gpu_ids = self.gpus.gpu_ids if self.gpus else ()
        async with contextlib.AsyncExitStack() as stack:
            async with lock_gpus_for_start(self.workers.cache_dir, gpu_ids, exclusive=self.model.engine == "vllm"):
                launch = launcher.launch(self.model, self.allotment, self.gpus, self.printed)
                running = await stack.enter_async_context(launch)
            if self.model.managed and self.model.served_methods:
                url = await stack.enter_async_context(Door(running.address, self.workers.cache_dir).open(HOST))
                running.address = replace(running.address, loader_url=url)
            yield running

    def train(self, spec: TuningSpec, home: str) -> AsyncGenerator[Checked | Event]:
        return training.train(self.workers, spec, home, self.allotment, self.gpus, self.printed)

    async def lost(self) -> NoReturn:
        while True:
            await asyncio.Future()


class LocalRuntime:
    def __init__(self, workers: Workers, session: aiohttp.ClientSession) -> None:
        self._workers, self._machine = workers, workers.machine
        self._engines = Engines(session, workers.environment, workers.machine)
        self.checks = Checks(session)
        self._remotes = Remotes(self.checks, workers.environment)
        self._gpu_allocator = GpuAllocator(self.list_gpus)

    @contextlib.asynccontextmanager
    async def hold(
        self, name: str, model: Model, need: Need | None, waiting: Callable[[str], None], lease: GpuLease | None = None
    ) -> AsyncIterator[Berth]:
        if model.engine == "remote":
            yield self._remotes.berth(model)
            return
        async with contextlib.AsyncExitStack() as stack:
            lease, gpus, allotment = lease or GpuLease(), None, None
            if request := self._build_gpu_request(model, need, lease):
                stack.callback(self._gpu_allocator.release_gpus, lease)
                gpus = await self._gpu_allocator.acquire_gpus(
                    lease, request, waiting, lambda _: shortfall(need, self._machine.free.size) if need else ""
                )
            if need:
                allotment = await stack.enter_async_context(
                    self._machine.hold(need, gpus.gpu_ids if gpus else (), waiting)
                )
            printed = Log(self._workers.environment)
            yield LocalBerth(self._workers, self._engines, model, allotment, gpus, printed, platform.node())

    def adopt(self, status: ReplicaStatus, lease: GpuLease) -> contextlib.AbstractAsyncContextManager[Berth] | None:
        return self._remotes.adopt(status)

    async def machines(self) -> list[MachineStatus]:
        return [MachineStatus(platform.node(), True, *self._machine.whole.size, *self._machine.free.size)]

    async def list_gpus(self) -> list[Gpu]:
        return await asyncio.to_thread(self._machine.gpu_inventory.read_gpus)

    async def default_shape(self) -> dict[str, Any]:
        return unit_shape(self._machine.whole.size)

    async def keep_only(self, names: Callable[[], set[str]]) -> None:
        """An earlier leader's processes ended with it."""

    def let_go(self) -> None:
        """Nothing here can outlive this process."""

    def _build_gpu_request(self, model: Model, need: Need | None, lease: GpuLease) -> GpuRequest | None:
        """The operator's replicas make do with the GPUs that there are."""
        gpu_count = len(self._machine.whole.gpus)
        if not (gpu_count and (request := build_gpu_request(model, need, lease))):
            return None
        if (request.device_index or 0) >= gpu_count:
            raise ReplicaFailed(f"`device: {model.device}` is out of range: the last GPU is `cuda:{gpu_count - 1}`.")
        return request if need else msgspec.structs.replace(request, gpu_count=min(request.gpu_count, gpu_count))
