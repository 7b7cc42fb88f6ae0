"""One berth on a Ray node. It runs what a single server would run, and the processes end with it.

Any call may be repeated, since its answer may be lost. None takes long: one that waits gives None, to be made again.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec
import ray

from submeter.core.records import Model
from submeter.core.resources import Need
from submeter.core.status import Address
from submeter.core.tuning import Checked, Event, TuningSpec
from submeter.runtime import training
from submeter.runtime.door import Door
from submeter.runtime.gpus.resources import GpuAllocation
from submeter.runtime.local import LocalBerth
from submeter.runtime.log import Log
from submeter.runtime.managed import Engines
from submeter.runtime.ray.gpus import bind_allocation
from submeter.runtime.ray.node import Node
from submeter.runtime.ray.wire import WAIT_S, Report, role
from submeter.runtime.workers import Workers
from submeter.settings import Settings


class BerthActor:
    def __init__(self, model: str, need: Need | None, planned_gpus: Any, orphaned_after_s: float) -> None:
        settings, context = Settings.read(), ray.get_runtime_context()
        if settings.environment.get("RAY_AUTH_MODE", "").lower() != "token":
            raise RuntimeError("This node takes work from anyone. Start it with RAY_AUTH_MODE=token.")
        # Engines are not to have Ray's token, nor the one thread that Ray allows an actor with no CPU.
        environment = {
            name: value
            for name, value in settings.public_environment.items()
            if not name.startswith("RAY_") and name != "OMP_NUM_THREADS"
        }
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(context.get_accelerator_ids().get("GPU", ()))
        self._model, self._node = Model.model_validate_json(model), Node(environment, settings.cache_dir)
        self._allotment = self._node.take(Need(*need)) if need else None
        planned = msgspec.convert(planned_gpus, GpuAllocation | None)
        self._gpus = bind_allocation(planned, self._node.gpu_inventory.read_gpus()) if planned else None
        self._workers, self._printed = Workers(settings.cache_dir, environment, self._node), Log(environment)
        self._node_id, self._host = context.get_node_id(), ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._launch: _Launch | None = None
        self._training: _Training | None = None
        self._changing = asyncio.Lock()
        self._contacted = time.monotonic()
        threading.Thread(target=self._end_if_orphaned, args=[orphaned_after_s], daemon=True).start()

    async def report(self, known: int | None) -> Any:
        """The log is left out if it is the one that the caller has."""
        self._contacted, tail = time.monotonic(), self._printed.tail
        version = hash(tail)
        return msgspec.to_builtins(
            Report(
                self._node_id,
                role(self._model, self._allotment and self._allotment.size),
                version,
                None if version == known else tail,
                self._gpus,
            )
        )

    async def launch(self) -> Any:
        if not self._launch or (self._launch.address.done() and self._launch.task.done()):
            self._launch = _Launch(self)
        launch = self._launch
        either: list[asyncio.Future[Any]] = [launch.address, launch.task]
        await asyncio.wait(either, timeout=WAIT_S, return_when=asyncio.FIRST_COMPLETED)
        if launch.task.done() and not launch.address.done():
            self._launch = None
            return launch.task.result()
        return msgspec.to_builtins(launch.address.result()) if launch.address.done() else None

    async def exited(self, address_id: str) -> str | None:
        launch = self._launched(address_id)
        return await _soon(launch.ending) if launch else "A replica ended while no server watched it."

    async def drain(self, address_id: str) -> bool | None:
        launch = self._launched(address_id)
        return None if launch and launch.door and launch.door.calls else True

    async def stop(self, address_id: str | None) -> bool | None:
        """With no id, it stops whatever runs or is starting."""
        if not (launch := self._launched(address_id) if address_id else self._launch):
            return True
        if not (launch.task.cancelling() or launch.ending.done()):
            launch.task.cancel()
        await asyncio.wait([launch.task], timeout=WAIT_S)
        if launch.task.done() and self._launch is launch:
            self._launch = None
        return launch.task.done() or None

    async def train(self, run_id: str, spec: Any, home: str) -> bool:
        async with self._changing:
            if self._training and self._training.id != run_id:
                await self._training.end()
                self._training = None
            if not self._training:
                job = msgspec.convert(spec, TuningSpec)
                self._training = _Training(
                    run_id, training.train(self._workers, job, home, self._allotment, self._gpus, self._printed)
                )
        return True

    async def event(self, run_id: str, number: int) -> Any:
        """False after the last one."""
        return await self._training.event(number) if self._training and self._training.id == run_id else False

    async def end_training(self, run_id: str) -> bool:
        async with self._changing:
            if self._training and self._training.id == run_id:
                ending, self._training = self._training, None
                await ending.end()
        return True

    async def _serve(self, launch: _Launch) -> None:
        following = asyncio.create_task(self._node.follow())
        try:
            async with aiohttp.ClientSession() as session:
                engines = Engines(session, self._workers.environment, self._node)
                berth = LocalBerth(self._workers, engines, self._model, self._allotment, self._gpus, self._printed, "")
                async with berth.launch() as running:
                    launch.door = Door(running.address, self._workers.cache_dir)
                    async with launch.door.open(self._host) as url:
                        launch.address.set_result(replace(running.address, url=url, loader_url=None))
                        launch.ending.set_result(await running.exited())
        finally:
            following.cancel()

    def _launched(self, address_id: str) -> _Launch | None:
        launch = self._launch
        return launch if launch and launch.address.done() and launch.address.result().id == address_id else None

    def _end_if_orphaned(self, after_s: float) -> None:
        while (left_s := self._contacted + after_s - time.monotonic()) > 0:
            time.sleep(left_s)
        os._exit(0)


class _Launch:
    def __init__(self, actor: BerthActor) -> None:
        self.address, self.ending = asyncio.Future[Address](), asyncio.Future[str]()
        self.door: Door | None = None
        self.task = asyncio.create_task(actor._serve(self))


class _Training:
    """An event is read only when it is asked for, so a mirror saves no progress past what a leader can be told."""

    def __init__(self, run_id: str, events: AsyncGenerator[Checked | Event]) -> None:
        self.id, self._events, self._number = run_id, events, 0
        self._next = asyncio.create_task(self._read())

    async def event(self, number: int) -> Any:
        if number > self._number:
            self._number, self._next = number, asyncio.create_task(self._read())
        return await _soon(self._next)

    async def end(self) -> None:
        self._next.cancel()
        await asyncio.wait([self._next])
        with contextlib.suppress(Exception):
            await self._events.aclose()

    async def _read(self) -> Any:
        return msgspec.to_builtins(await anext(self._events, False))


async def _soon[T](future: asyncio.Future[T]) -> T | None:
    await asyncio.wait([future], timeout=WAIT_S)
    return future.result() if future.done() and not future.cancelled() else None
