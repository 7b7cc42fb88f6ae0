"""What only one gateway does at a time: it reconciles, scales, bills, trains and sweeps."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from submeter.control.board import Board
from submeter.control.bulletin import Bulletin
from submeter.control.chores import background, every
from submeter.control.fleet import Fleet, Listener
from submeter.control.reconciler import LAG_S, Reconciler
from submeter.control.registry import Registry
from submeter.control.scaling import Scaler
from submeter.control.timekeeper import Timekeeper
from submeter.control.tuning.jobs import TuningJobs
from submeter.control.tuning.queue import TuningQueue
from submeter.core.errors import SubmeterError, Unavailable
from submeter.core.fleet import Topic
from submeter.core.records import OPERATOR, Cluster, Tenant
from submeter.core.status import Demand, Pulse
from submeter.runtime.interface import Runtime
from submeter.store.database import Departed
from submeter.store.demands import DemandStore
from submeter.store.holdings import HoldingStore

SWEEP_S = 60
_DETAILS_S = 2

type Sweep = Callable[[Departed], Awaitable[None]]

log = logging.getLogger(__name__)


class Traffic(Protocol):
    """That of all gateways together."""

    def demands(self) -> dict[str, Demand]: ...

    def pulse(self, address_id: str) -> Pulse: ...


@dataclass(kw_only=True)
class Leader:
    fleet: Fleet
    registry: Registry
    board: Board
    traffic: Traffic
    open_runtime: Callable[[], AbstractAsyncContextManager[Runtime]]
    holdings: HoldingStore
    demands: DemandStore
    tuning: TuningJobs
    sweeps: Sequence[Sweep]
    local: bool
    """Replicas are this gateway's own processes."""
    clock: Callable[[], float]
    _last: bool = False
    """It is stopping, and no other gateway could take over."""

    @contextlib.asynccontextmanager
    async def standing_by(self) -> AsyncIterator[None]:
        """If this gateway leads already, it is at work when the context begins, and a failure to start is raised."""
        async with contextlib.AsyncExitStack() as office:
            term = self.fleet.term
            if self.fleet.leads:
                await office.enter_async_context(self._term())
            try:
                async with background(self._follow_elections(office, term)):
                    yield
            finally:
                with contextlib.suppress(Unavailable):
                    self._last = not await self.fleet.store.others_seated()

    async def _follow_elections(self, office: contextlib.AsyncExitStack, served: int) -> None:
        while True:
            await self.fleet.next_beat()
            if (term := self.fleet.term) == served:
                continue
            try:
                await office.aclose()
                if self.fleet.leads:
                    log.info("This gateway takes the lead.")
                    await office.enter_async_context(self._term())
                served = term
            except Exception as error:
                log.error("This gateway cannot lead: %s", error, exc_info=not isinstance(error, SubmeterError))
                await self.fleet.resign()

    @contextlib.asynccontextmanager
    async def _term(self) -> AsyncIterator[None]:
        self.fleet.in_office = True
        try:
            async with self.open_runtime() as runtime, contextlib.AsyncExitStack() as stack:
                await self._take_office(runtime, stack)
                yield
        finally:
            self.fleet.in_office = False

    async def _take_office(self, runtime: Runtime, stack: contextlib.AsyncExitStack) -> None:
        fleet, catalog, clock = self.fleet, self.registry.catalog, self.clock
        inherited, accounts = await self.board.read(), await self.holdings.open_accounts()
        timekeeper = Timekeeper(catalog, self.holdings, accounts, clock)
        bulletin = Bulletin(fleet, inherited, local=self.local)
        observers = (self.board.show, timekeeper.observe, bulletin.observe)
        reconciler = Reconciler(
            catalog, runtime, observers, inherited, self.traffic.pulse, lambda: LAG_S * fleet.in_company
        )
        scaler = Scaler(catalog, reconciler, self.traffic.demands, self.demands, clock)
        queue = TuningQueue(self.tuning, reconciler, clock)

        async def hand_over() -> None:
            if not (self._last and fleet.leads):
                runtime.let_go()
            with contextlib.suppress(Unavailable):
                await timekeeper.write(flush=lambda _: True)
            await queue.close()
            await reconciler.close()

        async def flush(tenant_id: str, _: bytes) -> None:
            await timekeeper.write(flush=lambda row: tenant_id in ("", row.tenant_id))

        stack.push_async_callback(hand_over)
        listeners: dict[str, Listener] = {Topic.NEW_JOB: queue.take_in, Topic.CANCELLED_JOB: queue.cancel}
        stack.enter_context(self._in_charge(reconciler, listeners | {Topic.BILL: flush}))
        await stack.enter_async_context(background(bulletin.keep_posting(reconciler)))
        await queue.take_in()
        for chore in (scaler.adjust, scaler.note, timekeeper.write, queue.advance):
            await stack.enter_async_context(every(0, chore, clock))
        for sweep in (*self.sweeps, self.demands.sweep, queue.sweep):
            await stack.enter_async_context(every(SWEEP_S, partial(sweep, self._departed), clock))
        await stack.enter_async_context(every(SWEEP_S, partial(self._tidy, reconciler, runtime), clock))
        details = partial(bulletin.post_details, reconciler, runtime)
        await stack.enter_async_context(every(_DETAILS_S, details, time.monotonic))

    @contextlib.contextmanager
    def _in_charge(self, reconciler: Reconciler, listeners: dict[str, Listener]) -> Iterator[None]:
        self.board.firsthand = True
        self.registry.observers.append(reconciler.reconcile)
        self.fleet.listeners.update(listeners)
        try:
            reconciler.reconcile()
            yield
        finally:
            for topic in listeners:
                del self.fleet.listeners[topic]
            self.registry.observers.remove(reconciler.reconcile)
            self.board.firsthand = False
            self.board.refresh()

    async def _departed(self, tenant_ids: Iterable[str]) -> set[str]:
        await self.registry.catch_up()  # Or one that another gateway has just made would seem to be gone.
        return {each for each in tenant_ids if each != OPERATOR and not self.registry.catalog.with_id(Tenant, each)}

    async def _tidy(self, reconciler: Reconciler, runtime: Runtime) -> None:
        await runtime.keep_only(reconciler.names)
        await self.fleet.notices.sweep(
            {"", *reconciler.names(), *(each.id for each in self.registry.catalog.all(Cluster))}
        )
