"""Chooses GPUs and budgets for requests, given the allocations that exist. It has no state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from submeter.runtime.gpus.resources import (
    UNLIMITED_GB,
    VLLM_UNKNOWN_MINIMUM_GB,
    Gpu,
    GpuAllocation,
    GpuKey,
    GpuRequest,
    GpuShare,
)

_GROWTH_FRACTION = 0.7
"""Budgets grow past `sufficient_gb` only up to this fraction of a GPU's free memory. The rest is for later replicas."""
_EMBEDDER_RESERVE_GB = 2.1
"""A chat replica leaves this much for a small embedding model, unless it needs it to start."""


class Candidate(NamedTuple):
    request: GpuRequest
    allowed_keys: frozenset[GpuKey]


class _Levels(NamedTuple):
    minimum_gb: float
    sufficient_gb: float
    preferred_gb: float


@dataclass
class GpuLoad:
    """One GPU during planning."""

    gpu: Gpu
    colocated_requests: list[GpuRequest] = field(default_factory=list)
    """Those that are allocated, and those that are planned."""
    allocated_gb: float = 0
    embedders_gb: float = 0
    planned: dict[int, _Levels] = field(default_factory=dict)
    """By the candidate's index."""

    @property
    def free_gb(self) -> float:
        return max(self.gpu.usable_gb - self.allocated_gb, 0)

    def compute_levels(self, request: GpuRequest) -> _Levels:
        levels = _Levels(request.minimum_gb, request.sufficient_gb, request.preferred_gb)
        if request.max_fraction:
            cap_gb = request.max_fraction * self.gpu.total_gb
            if request.minimum_gb >= UNLIMITED_GB:  # The operator set the utilization.
                return _Levels(cap_gb, cap_gb, cap_gb)
            if request.minimum_gb > cap_gb:  # vLLM's options, such as quantization, can invalidate the estimate.
                levels = _Levels(VLLM_UNKNOWN_MINIMUM_GB, UNLIMITED_GB, UNLIMITED_GB)
            levels = _Levels(*(min(level_gb, cap_gb) for level_gb in levels))
        ceiling_gb = self.gpu.usable_gb - _EMBEDDER_RESERVE_GB * request.prefers_idle_gpu
        return levels._replace(sufficient_gb=max(levels.minimum_gb, min(levels.sufficient_gb, ceiling_gb)))

    def allows_sharing(self, request: GpuRequest) -> bool:
        """Whether `colocated_requests` may share it with the request, whatever the memory."""
        return not any(
            request.exclusive or other.exclusive or (request.dedicated and other.dedicated)
            for other in self.colocated_requests
        )

    def can_fit_request(self, request: GpuRequest) -> bool:
        planned_gb = sum(levels.minimum_gb for levels in self.planned.values())
        has_room = not self.gpu.total_gb or planned_gb + self.compute_levels(request).minimum_gb <= self.free_gb
        return has_room and self.allows_sharing(request)

    def compute_rank(self, request: GpuRequest) -> tuple[float, ...]:
        """Lower is better. Embedding replicas join busy GPUs, so that whole GPUs remain for dedicated units."""
        spare_gb = self.free_gb - sum(levels.sufficient_gb for levels in self.planned.values())
        if request.dedicated:
            return bool(self.colocated_requests), -round(spare_gb), len(self.colocated_requests)
        has_dedicated_replica = any(other.dedicated for other in self.colocated_requests)
        lacks_sufficient_memory = bool(self.gpu.total_gb) and spare_gb < self.compute_levels(request).sufficient_gb
        same_model_count = sum(other.model_name == request.model_name for other in self.colocated_requests)
        if not request.prefers_idle_gpu:
            return (
                has_dedicated_replica,
                lacks_sufficient_memory,
                same_model_count,
                not self.colocated_requests,
                -round(spare_gb),
            )
        busy_count = sum(other.prefers_idle_gpu for other in self.colocated_requests)
        return (
            has_dedicated_replica,
            lacks_sufficient_memory,
            busy_count,
            same_model_count,
            -round(spare_gb + self.embedders_gb),
            not self.colocated_requests,
        )

    def divide_memory(self) -> dict[int, float]:
        """The budget of each planned request."""
        budgets = {index: levels.minimum_gb for index, levels in self.planned.items()}
        _grow_budgets(budgets, {index: each.sufficient_gb for index, each in self.planned.items()}, self.free_gb)
        preferred = {index: each.preferred_gb for index, each in self.planned.items()}
        _grow_budgets(budgets, preferred, _GROWTH_FRACTION * self.free_gb)
        return budgets


def build_loads(gpus: Iterable[Gpu], allocations: Iterable[GpuAllocation]) -> dict[GpuKey, GpuLoad]:
    loads = {gpu.key: GpuLoad(gpu) for gpu in gpus}
    for allocation in allocations:
        for share in allocation.shares:
            if load := loads.get((allocation.machine, share.gpu_id)):
                load.colocated_requests.append(allocation.request)
                load.allocated_gb += share.budget_gb
                load.embedders_gb += 0 if allocation.request.prefers_idle_gpu else share.budget_gb
    return loads


def plan_allocations(
    gpus: Sequence[Gpu], allocations: Sequence[GpuAllocation], candidates: Sequence[Candidate]
) -> list[GpuAllocation | None]:
    """One entry for each candidate, None if it has no room. Candidates that land on one GPU divide its free memory.

    Dedicated replicas choose first, unless that leaves more of the operator's replicas without room.
    """

    def count_unplaced(plan: list[GpuAllocation | None]) -> int:
        return sum(not (each.request.dedicated or result) for each, result in zip(candidates, plan, strict=True))

    plan = _plan_in_order(build_loads(gpus, allocations), candidates, dedicated_first=True)
    if count_unplaced(plan) and any(each.request.dedicated for each in candidates):
        alternative = _plan_in_order(build_loads(gpus, allocations), candidates, dedicated_first=False)
        return min(plan, alternative, key=count_unplaced)
    return plan


def _plan_in_order(
    loads: dict[GpuKey, GpuLoad], candidates: Sequence[Candidate], *, dedicated_first: bool
) -> list[GpuAllocation | None]:
    def compute_priority(index: int) -> tuple[float, ...]:
        """The most constrained go first."""
        request = candidates[index].request
        is_unpinned, is_shared = request.device_index is None, not request.exclusive
        return request.dedicated != dedicated_first, is_unpinned, is_shared, -request.gpu_count, -request.minimum_gb

    chosen: dict[int, list[GpuLoad]] = {}
    rejected: set[Candidate] = set()
    for index in sorted(range(len(candidates)), key=compute_priority):
        candidate = candidates[index]
        if candidate in rejected or not (selection := _select_gpus(loads, candidate)):
            rejected.add(candidate)
            continue
        chosen[index] = selection
        for load in selection:
            load.colocated_requests.append(candidate.request)
            load.planned[index] = levels = load.compute_levels(candidate.request)
            load.embedders_gb += 0 if candidate.request.prefers_idle_gpu else levels.sufficient_gb
    return [
        _build_allocation(index, candidate.request, chosen[index]) if index in chosen else None
        for index, candidate in enumerate(candidates)
    ]


def _select_gpus(loads: dict[GpuKey, GpuLoad], candidate: Candidate) -> list[GpuLoad] | None:
    """The best `gpu_count` GPUs that are on one machine. Among equals, a dedicated replica takes the last."""
    request = candidate.request
    fitting = [load for key, load in loads.items() if key in candidate.allowed_keys and load.can_fit_request(request)]
    direction = -1 if request.dedicated else 1
    by_machine: dict[str, list[GpuLoad]] = defaultdict(list)
    for load in sorted(fitting[::direction], key=lambda load: load.compute_rank(request)):
        (selection := by_machine[load.gpu.machine]).append(load)
        if len(selection) == request.gpu_count:
            return selection[::direction]
    return None


def _build_allocation(index: int, request: GpuRequest, loads: list[GpuLoad]) -> GpuAllocation:
    takes_remainder, shares = request.dedicated or request.exclusive, []
    for load in loads:
        budgets = load.divide_memory()
        if not load.gpu.total_gb:
            budget_gb = request.minimum_gb if request.is_fixed else 0
        else:
            budget_gb = budgets[index] + (load.free_gb - sum(budgets.values()) if takes_remainder else 0)
        shares.append(GpuShare(load.gpu.id, load.gpu.total_gb, budget_gb))
    owns_whole_gpus = takes_remainder and all(len(load.colocated_requests) == 1 for load in loads)
    return GpuAllocation(request, loads[0].gpu.machine, tuple(shares), owns_whole_gpus)


def _grow_budgets(budgets: dict[int, float], targets: dict[int, float], limit_gb: float) -> None:
    """Raises `budgets` towards `targets` by equal amounts, while their sum stays within `limit_gb`."""
    spare_gb = max(limit_gb - sum(budgets.values()), 0)
    shortfalls = sorted((max(targets[index] - budget_gb, 0), index) for index, budget_gb in budgets.items())
    for position, (shortfall_gb, index) in enumerate(shortfalls):
        increase_gb = min(shortfall_gb, spare_gb / (len(shortfalls) - position))
        budgets[index] += increase_gb
        spare_gb -= increase_gb
