"""Holds the GPU allocations of one machine or one Ray cluster, and queues the requests that have no room."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterable
from dataclasses import dataclass, field

from submeter.runtime.gpus.foreign_memory import ForeignMemoryTracker
from submeter.runtime.gpus.planner import Candidate, GpuLoad, build_loads, plan_allocations
from submeter.runtime.gpus.reasons import explain_shortage
from submeter.runtime.gpus.resources import Gpu, GpuAllocation, GpuKey, GpuLease, GpuRequest, LeasePhase

POLL_INTERVAL_S = 2
"""Other programs free memory without notice."""
_ACCEPTABLE_FRACTION = 0.9
"""A request waits for an outgoing replica's memory if it would otherwise get less than this fraction of its budget."""
_AWAITING_RELEASE = "A replica is waiting for the GPU memory of an outgoing replica."


@dataclass(eq=False)
class _Waiter:
    lease: GpuLease
    request: GpuRequest
    report_reason: Callable[[str], None]
    find_resource_shortage: Callable[[str], str]
    granted: asyncio.Future[GpuAllocation | None] = field(default_factory=asyncio.Future)
    reserved_keys: frozenset[GpuKey] = frozenset()
    """The GPUs that the operator's replicas are vacating for it."""
    deferred: bool = False
    """It waits for an outgoing replica's memory."""


class GpuAllocator:
    """A running replica's budget never changes. Requests that are pending together are planned together."""

    def __init__(self, read_gpus: Callable[[], Awaitable[list[Gpu]]]) -> None:
        self._read_gpus, self._foreign_memory = read_gpus, ForeignMemoryTracker()
        self._allocations: dict[GpuLease, GpuAllocation] = {}
        self._waiters: list[_Waiter] = []
        self._changed = asyncio.Event()
        self._scheduler: asyncio.Task[None] | None = None

    async def acquire_gpus(
        self,
        lease: GpuLease,
        request: GpuRequest,
        report_reason: Callable[[str], None],
        find_resource_shortage: Callable[[str], str] = lambda _: "",
    ) -> GpuAllocation | None:
        """Waits until the request has room. None sends it to the CPU. `release_gpus` must follow, even if cancelled.

        `report_reason` is told why it waits, and "" when room is on its way. `find_resource_shortage` says what
        else a machine lacks for it, such as cores.
        """
        self._waiters.append(waiter := _Waiter(lease, request, report_reason, find_resource_shortage))
        self._changed.set()
        if not self._scheduler or self._scheduler.done():
            self._scheduler = asyncio.create_task(self._run_scheduler())
        try:
            return await waiter.granted
        finally:
            self._waiters.remove(waiter)
            self._changed.set()

    def record_allocation(self, lease: GpuLease, allocation: GpuAllocation) -> None:
        """For an allocation that differs from the planned one, or that an earlier leader made."""
        if lease not in self._allocations:
            self._foreign_memory.discard_baselines(allocation.keys)
        self._allocations[lease] = allocation

    def release_gpus(self, lease: GpuLease) -> None:
        lease.displaced = False
        if released := self._allocations.pop(lease, None):
            self._changed.set()
            for waiter in self._list_pending() if lease.phase is not LeasePhase.ACTIVE else ():
                if waiter.deferred or waiter.request.model_name == released.request.model_name:
                    waiter.report_reason("")  # The gateway would otherwise fail the requests that wait for it.

    def list_allocations(self, without: Container[GpuLease] = ()) -> list[GpuAllocation]:
        return [allocation for lease, allocation in self._allocations.items() if lease not in without]

    async def _run_scheduler(self) -> None:
        while self._list_pending():
            self._changed.clear()
            try:
                gpus = await self._read_gpus()
                if not self._changed.is_set():  # A release would make the reading stale.
                    self._schedule_waiters(self._annotate_gpus(gpus))
            except Exception as error:
                for waiter in self._list_pending():
                    waiter.granted.set_exception(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL_S):
                    await self._changed.wait()
        self._set_displaced(set())

    def _list_pending(self) -> list[_Waiter]:
        return [waiter for waiter in self._waiters if not waiter.granted.done()]

    def _annotate_gpus(self, gpus: list[Gpu]) -> list[Gpu]:
        loads = build_loads(gpus, self._allocations.values()).values()
        annotate_gpu = self._foreign_memory.annotate_gpu
        return [annotate_gpu(load.gpu, load.allocated_gb if load.colocated_requests else None) for load in loads]

    def _schedule_waiters(self, gpus: list[Gpu]) -> None:
        for waiter in self._list_pending() if {gpu.has_torch_support for gpu in gpus} == {False} else ():
            if waiter.request.needs_torch:
                waiter.granted.set_result(None)
        candidates = {waiter: self._build_candidate(waiter, gpus) for waiter in self._list_pending()}
        names = {waiter.request.model_name for waiter in candidates}
        outgoing = {
            lease
            for lease, allocation in self._allocations.items()
            if lease.phase is LeasePhase.RETIRING
            or (lease.phase is LeasePhase.SUPERSEDED and allocation.request.model_name in names)
        }
        later_plan = self._plan_waiters(gpus, candidates, outgoing) if outgoing else {}
        plan = self._plan_waiters(gpus, candidates)
        while starved := [waiter for waiter in plan if _is_starved(plan[waiter], later_plan.get(waiter))]:
            plan = self._plan_waiters(gpus, {each: candidates[each] for each in plan if each is not starved[-1]})
        for waiter, allocation in plan.items():
            self._allocations[waiter.lease] = allocation
            waiter.report_reason("")
            waiter.granted.set_result(allocation)

        displaced: set[GpuLease] = set()
        for waiter in self._list_pending():
            waiter.deferred = waiter in later_plan
            if waiter.deferred:
                displaced |= outgoing & self._find_colocated_allocations(later_plan[waiter].keys).keys()
            elif waiter.request.dedicated and not self._find_colocated_allocations(waiter.reserved_keys):
                waiter.reserved_keys = frozenset()
                waiter.reserved_keys = self._find_vacatable_gpus(gpus, self._build_candidate(waiter, gpus))
            displaced |= self._find_colocated_allocations(waiter.reserved_keys).keys()
            waiter.report_reason(self._explain_wait(waiter, gpus, candidates[waiter]))
        self._set_displaced(displaced)

    def _plan_waiters(
        self, gpus: list[Gpu], candidates: dict[_Waiter, Candidate], without: Container[GpuLease] = ()
    ) -> dict[_Waiter, GpuAllocation]:
        plan = plan_allocations(gpus, self.list_allocations(without), list(candidates.values()))
        return {waiter: allocation for waiter, allocation in zip(candidates, plan, strict=True) if allocation}

    def _build_candidate(self, waiter: _Waiter, gpus: list[Gpu]) -> Candidate:
        machines = {machine for machine in {gpu.machine for gpu in gpus} if not waiter.find_resource_shortage(machine)}
        keys = self._list_usable_keys(waiter.request, [gpu for gpu in gpus if gpu.machine in machines])
        return Candidate(waiter.request, keys | waiter.reserved_keys)

    def _list_usable_keys(self, request: GpuRequest, gpus: list[Gpu]) -> frozenset[GpuKey]:
        if request.device_index is not None:
            gpus = gpus[request.device_index :][:1]
        reserved_keys = {key for waiter in self._list_pending() for key in waiter.reserved_keys}
        return frozenset(gpu.key for gpu in gpus if gpu.has_torch_support or not request.needs_torch) - reserved_keys

    def _find_colocated_allocations(self, keys: Iterable[GpuKey]) -> dict[GpuLease, GpuAllocation]:
        return {lease: each for lease, each in self._allocations.items() if not each.keys.isdisjoint(keys)}

    def _find_vacatable_gpus(self, gpus: list[Gpu], candidate: Candidate) -> frozenset[GpuKey]:
        """GPUs whose replicas all fit elsewhere, and so can move for a dedicated replica without downtime."""
        by_machine: dict[str, list[GpuKey]] = defaultdict(list)
        loads = build_loads(gpus, self.list_allocations())
        for key, load in sorted(loads.items(), key=lambda each: -each[1].free_gb):
            keys = frozenset([*by_machine[load.gpu.machine], key])
            fits_alone = key in candidate.allowed_keys and GpuLoad(load.gpu).can_fit_request(candidate.request)
            if fits_alone and self._can_vacate(gpus, keys):
                by_machine[load.gpu.machine].append(key)
                if len(keys) == candidate.request.gpu_count:
                    return keys
        return frozenset()

    def _can_vacate(self, gpus: list[Gpu], keys: frozenset[GpuKey]) -> bool:
        colocated_allocations = self._find_colocated_allocations(keys)
        if any(
            lease.for_training or allocation.request.dedicated for lease, allocation in colocated_allocations.items()
        ):
            return False
        requests = [allocation.request for allocation in colocated_allocations.values()]
        moves = [Candidate(request, self._list_usable_keys(request, gpus) - keys) for request in requests]
        return all(plan_allocations(gpus, self.list_allocations(), moves))

    def _explain_wait(self, waiter: _Waiter, gpus: list[Gpu], candidate: Candidate) -> str:
        if waiter.deferred or waiter.reserved_keys:
            return _AWAITING_RELEASE
        shortages = [waiter.find_resource_shortage(machine) for machine in sorted({gpu.machine for gpu in gpus})]
        if shortages and all(shortages):
            return shortages[0]
        allowed_gpus = [gpu for gpu in gpus if gpu.key in candidate.allowed_keys]
        return explain_shortage(waiter.request, build_loads(allowed_gpus, self._allocations.values()).values())

    def _set_displaced(self, displaced: set[GpuLease]) -> None:
        for lease in self._allocations:
            if lease.displaced != (lease in displaced):
                lease.displaced = lease in displaced
                lease.on_displaced()


def _is_starved(allocation: GpuAllocation, later: GpuAllocation | None) -> bool:
    return later is not None and allocation.budget_gb < _ACCEPTABLE_FRACTION * later.budget_gb
