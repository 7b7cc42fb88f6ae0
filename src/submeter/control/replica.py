"""Keeps one replica alive: starts it, watches it, and replaces it when it dies or hangs."""

import asyncio
import hashlib
import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NoReturn

from submeter.core.errors import ReplicaFailed, SubmeterError
from submeter.core.records import Model
from submeter.core.resources import Need
from submeter.core.status import Address, Pulse, ReplicaStatus, State
from submeter.runtime.gpus.resources import GpuLease, LeasePhase
from submeter.runtime.interface import Berth, BerthLost, Running, Runtime

CHECK_INTERVAL_S = 1
DRAIN_S = 600
TRIES_IN_PLACE = 4
"""After so many failures in a row, a replica has its berth only while it tries. Nobody pays for it meanwhile."""
_STEADY_S = 10
_PATIENCE_S = {"builtin": 8, "remote": 20}
_MANAGED_PATIENCE_S = 30
"""How long a replica may miss health checks before it counts as hung."""
_LOADING = "The model is loading."
_CATALOGUE = {"license", "deprecated", "successor", "prices", "hosting", "fine_tuning", "chunk_tokens_per_s"}
_NOT_RUN = {*_CATALOGUE, "matryoshka", "applied"}
"""The fields of a model whose change needs no restart."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Duty:
    """What a replica is for. One that does not serve only holds its place, for fine-tuning jobs."""

    model: Model
    need: Need | None
    """With one, it is dedicated."""
    serves: bool
    is_priced: bool = False
    """Its unit has a price, so the operator's replicas do not share its GPUs."""

    @cached_property
    def fingerprint(self) -> str:
        fields = self.model.model_dump(mode="json", exclude=_NOT_RUN)
        parts = [fields, self.model.served_methods, self.need and list(map(float, self.need)), self.serves]
        if self.need and self.need.gpus:  # A lease's `exclusive` is fixed when the replica is created.
            parts.append(self.is_priced)
        return _digest(*parts)

    @cached_property
    def edition(self) -> str:
        return _digest(*self.model.edition)

    def create_lease(self) -> GpuLease:
        return GpuLease(for_training=not self.serves, exclusive=self.is_priced)

    def new_status(self) -> ReplicaStatus:
        return ReplicaStatus(State.STARTING, _LOADING, None, secrets.token_hex(8), "", self.fingerprint, self.edition)


@dataclass(frozen=True)
class Surroundings:
    """What all replicas share. `Reconciler` explains the last two."""

    runtime: Runtime
    traffic: Callable[[str], Pulse]
    lag_s: Callable[[], float]


class Replica:
    def __init__(
        self,
        duty: Duty | None,
        status: ReplicaStatus,
        around: Surroundings,
        on_change: Callable[[], None],
        lease: GpuLease,
        adopted: AbstractAsyncContextManager[Berth] | None = None,
    ) -> None:
        """One that is `adopted` has no `duty` if it is outdated, and then is never given another berth."""
        self.status, self._duty, self._around, self._on_change = status, duty, around, on_change
        self.berth: Berth | None = None
        self.lease, lease.on_displaced = lease, on_change
        self._retiring, self._last_log = False, ""
        self._failures = self._quick_ends = 0
        self.task = asyncio.create_task(self._hold_place(adopted))

    @property
    def ready(self) -> bool:
        return self.status.state is State.READY

    @property
    def log(self) -> str:
        """What it printed in its berth, or else in the one before."""
        return (self.berth and self.berth.log) or self._last_log

    def retire(self) -> None:
        """Stops it once its replies are finished. One that was adopted just now must first get to serving."""
        self._retiring, self.lease.phase = True, LeasePhase.RETIRING
        asyncio.get_running_loop().call_soon(self.task.cancel)

    def stop(self) -> None:
        self._retiring = False
        self.task.cancel()

    async def _hold_place(self, adopted: AbstractAsyncContextManager[Berth] | None) -> None:
        if adopted:
            await self._occupy(adopted)
        while duty := self._duty:
            await self._occupy(self._around.runtime.hold(self.status.id, duty.model, duty.need, self._wait, self.lease))
            await asyncio.sleep(self._pause_s() if self.status.state is State.FAILED else 0.1)

    def _pause_s(self) -> int:
        longest_s = 2 if self._duty and self._duty.model.engine == "remote" else 60
        return min(1 << min(self._failures - 1, 6), longest_s)

    def _wait(self, missing: str) -> None:
        if missing:
            self._set(State.WAITING, missing)
        elif self.status.state is State.WAITING:
            self._set(State.STARTING, _LOADING)

    async def _occupy(self, place: AbstractAsyncContextManager[Berth]) -> None:
        try:
            async with place as self.berth:
                try:
                    if self._duty and not self._duty.serves:
                        self._failures = 0
                        self._set(State.READY, "")
                        await self.berth.lost()
                    if self.status.state in (State.WAITING, State.STARTING):
                        self._set(State.STARTING, _LOADING)
                    await self._keep_alive(self.berth)
                except BerthLost as error:
                    self._set(State.LOST, error.message, self.status.address)
        except Exception as error:
            self._fail(error)
        finally:
            self._last_log, self.berth = self.log, None

    async def _keep_alive(self, berth: Berth) -> None:
        """Returns when it is time to give the berth up."""
        while True:
            try:
                async with berth.launch() as running:
                    began = time.monotonic()
                    await self._serve(running)
                self._quick_ends = self._quick_ends + 1 if time.monotonic() - began < _STEADY_S else 0
                if self._quick_ends > 2:
                    raise ReplicaFailed(f"It keeps ending soon after it starts. {self.status.reason}")
                self._failures = 0
            except BerthLost:
                raise
            except Exception as error:
                self._fail(error)
                if self._failures >= TRIES_IN_PLACE:
                    return
                await asyncio.sleep(self._pause_s())

    async def _serve(self, running: Running) -> None:
        self._set(State.READY, running.address.fallback_reason, running.address)
        exited = asyncio.create_task(running.exited())
        try:
            await self._watch(running, exited)
        except ReplicaFailed as error:
            self._set(State.LOST, error.message, running.address)
        except asyncio.CancelledError:
            if self._retiring:
                await self._drain(running, exited)
            raise
        finally:
            exited.cancel()

    async def _drain(self, running: Running, exited: asyncio.Task[str]) -> None:
        async def finish() -> None:
            await asyncio.sleep(self._around.lag_s())
            while self._around.traffic(running.address.id).calls:
                await asyncio.sleep(0.05)
            await running.drain()

        ways = [asyncio.create_task(finish()), asyncio.create_task(self._watch(running, exited))]
        try:
            await asyncio.wait(ways, timeout=DRAIN_S, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for way in ways:
                way.cancel()
            await asyncio.gather(*ways, return_exceptions=True)

    async def _watch(self, running: Running, exited: asyncio.Task[str]) -> NoReturn:
        clock = asyncio.get_running_loop().time
        answered, pulse = clock(), partial(self._around.traffic, running.address.id)
        patience_s = _PATIENCE_S.get(running.address.engine, _MANAGED_PATIENCE_S)
        while True:
            beats = pulse().beats
            await asyncio.wait([exited], timeout=CHECK_INTERVAL_S)
            if exited.done():
                raise ReplicaFailed(exited.result())
            if await self._around.runtime.checks.answers(running.address) or pulse().beats > beats:
                answered = clock()
                self._set(State.READY, running.address.fallback_reason, running.address)
            elif self.status.state is State.UNREADY and clock() - answered > patience_s:
                raise ReplicaFailed(f"A replica did not answer for {patience_s:g} seconds.")
            else:
                self._set(State.UNREADY, "A replica is not answering.", running.address)

    def _fail(self, error: Exception) -> None:
        self._failures += 1
        self._set(State.FAILED, error.message if isinstance(error, SubmeterError) else repr(error))

    def _set(self, state: State, reason: str, address: Address | None = None) -> None:
        address = address and address.keyed({})  # The status is written to the database.
        machine = self.berth.machine if self.berth else ""
        if (
            status := replace(self.status, state=state, reason=reason, address=address, machine=machine)
        ) != self.status:
            self.status = status
            level = logging.INFO if state in (State.READY, State.STARTING) else logging.WARNING
            name = self._duty.model.name if self._duty else "an outdated model"
            log.log(
                level, "%s", f"A replica of {name} {'has' if state is State.FAILED else 'is'} {state}. {reason}".strip()
            )
            self._on_change()


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
