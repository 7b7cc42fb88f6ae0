"""The leader's hold on one actor."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from submeter.core.status import Address
from submeter.core.tuning import Checked, Event, TuningSpec
from submeter.runtime.gpus.resources import GpuAllocation, GpuLease
from submeter.runtime.interface import BerthLost, Running
from submeter.runtime.ray.channel import MACHINE_LOST, Channel, Fault, Guard
from submeter.runtime.ray.wire import WAIT_S, Report

_REPORT_EVERY_S = 1
_ANSWER_S = WAIT_S + 4
_STOP_S, _KILL_S = 45, 5


@dataclass
class Term:
    """One gateway's time as leader."""

    channel: Channel
    may_act: Guard
    over: bool = False

    async def tidy(self, work: Callable[[], Awaitable[object]], within_s: float = _STOP_S) -> None:
        """Ends something, unless it is the next leader's now. What cannot be ended in time is left to `keep_only`."""
        if not self.over:
            with contextlib.suppress(TimeoutError, BerthLost):
                async with asyncio.timeout(within_s):
                    await work()


@dataclass(eq=False)
class RayBerth:
    term: Term
    name: str
    inherited: Address | None = None
    machine: str = ""
    log: str = ""
    report: Report | None = None
    gone: asyncio.Event = field(default_factory=asyncio.Event)
    lease: GpuLease = field(default_factory=GpuLease)
    record_gpus: Callable[[GpuLease, GpuAllocation], None] = lambda *_: None
    """Is told which GPUs Ray gave the actor."""

    async def hear(self) -> Report:
        """It also tells the actor that it has a leader."""
        self.report = msgspec.convert(await self.call("report", self.report and self.report.log_version), Report)
        self.log = self.log if self.report.log is None else self.report.log
        if self.report.gpus:
            self.record_gpus(self.lease, self.report.gpus)
        return self.report

    async def keep_in_touch(self) -> None:
        with contextlib.suppress(BerthLost):
            while True:
                with contextlib.suppress(Fault):
                    await self.hear()
                await asyncio.sleep(_REPORT_EVERY_S)

    async def call(self, method: str, *arguments: Any, guard: Guard | None = None) -> Any:
        try:
            if self.gone.is_set():
                raise BerthLost(MACHINE_LOST)
            return await self.term.channel.ask("call", self.name, method, *arguments, guard=guard)
        except BerthLost:
            self.gone.set()
            raise

    async def act(self, method: str, *arguments: Any) -> Any:
        """A call that only the leader may make."""
        return await self.call(method, *arguments, guard=self.term.may_act)

    async def wait(self, method: str, *arguments: Any) -> Any:
        while (value := await self.call(method, *arguments)) is None:
            await asyncio.sleep(0.05)
        return value

    @contextlib.asynccontextmanager
    async def launch(self) -> AsyncIterator[Running]:
        address, self.inherited = self.inherited, None
        try:
            while not address:
                address = msgspec.convert(await self.act("launch"), Address | None)
            yield _Launched(self, address)
        finally:
            await self.term.tidy(lambda: self._stop(address.id if address else None))

    async def train(self, spec: TuningSpec, home: str) -> AsyncGenerator[Checked | Event]:
        try:
            await self.act("train", run_id := secrets.token_hex(8), spec, home)
            for number in itertools.count():
                if not (event := await self.wait("event", run_id, number)):
                    return
                yield msgspec.convert(event, Checked | Event)
        finally:
            await self.term.tidy(lambda: self.act("end_training", run_id))

    async def lost(self) -> NoReturn:
        await self.gone.wait()
        raise BerthLost(MACHINE_LOST)

    async def end(self, *, started: bool) -> None:
        """Ray would kill the keeper along with the actor, and so leave an engine's own children running."""
        if started:
            await self.term.tidy(lambda: self._stop(None))
        await self.term.tidy(lambda: self.term.channel.ask("kill", self.name, guard=self.term.may_act), _KILL_S)

    async def _stop(self, address_id: str | None) -> None:
        """Nothing serves here any more, so there is no reason to wait for Ray to declare a silent node dead."""
        try:
            await self.term.may_act()
            while not await asyncio.wait_for(self.act("stop", address_id), _ANSWER_S):
                pass
        except TimeoutError:
            self.gone.set()


@dataclass
class _Launched:
    berth: RayBerth
    address: Address

    async def exited(self) -> str:
        try:
            return str(await self.berth.wait("exited", self.address.id))
        except BerthLost as error:
            return error.message

    async def drain(self) -> None:
        await self.berth.wait("drain", self.address.id)
