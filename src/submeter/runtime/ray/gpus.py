"""Maps GPU allocations onto Ray, which counts fractions of GPUs and chooses the GPU within a node itself.

An actor asks Ray for its budget as a fraction of the GPU, and takes at most that fraction of whichever GPU it is given.
Ray keeps a GPU's fractions within 1, so the budgets on it never exceed its memory.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from submeter.runtime.gpus.inventory import GpuInventory
from submeter.runtime.gpus.resources import UNLIMITED_GB, Gpu, GpuAllocation, GpuRequest, GpuShare
from submeter.runtime.ray.wire import NodeStatus
from submeter.settings import Settings

_RESOLUTION = 10_000
"""Ray's fixed-point denominator."""
_MINIMUM_GB = 0.5
"""Ray assigns no GPU to a fraction of 0."""
_UNMEASURED_CHAT_FRACTION, _UNMEASURED_EMBEDDING_FRACTION = 0.9, 0.1
"""Where the memory is unknown, a chat replica takes most of what is free."""


def probe_node(node_id: str, gpu_count: int) -> list[Gpu]:
    """Runs as a task on the node, which was declared to Ray with `gpu_count` GPUs."""
    return [replace(gpu, machine=node_id) for gpu in _get_inventory(gpu_count).read_gpus()[:gpu_count]]


@cache
def _get_inventory(gpu_count: int) -> GpuInventory:
    return GpuInventory({"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpu_count))), **Settings.read().environment})


def adapt_request(request: GpuRequest, nodes: Sequence[NodeStatus]) -> GpuRequest:
    """Ray grants several GPUs only whole, and packs fractions onto the fullest GPU that has room.

    So where nodes have several GPUs, a chat replica takes the largest default budget, and the next one cannot join it.
    """
    needs_own_gpu = request.prefers_idle_gpu and not request.is_fixed and any(node.machine.gpus > 1 for node in nodes)
    return replace(
        request,
        minimum_gb=max(request.minimum_gb, _MINIMUM_GB),
        preferred_gb=UNLIMITED_GB if needs_own_gpu else max(request.preferred_gb, _MINIMUM_GB),
        device_index=None,
        exclusive=request.exclusive or request.gpu_count > 1,
    )


def compute_num_gpus(allocation: GpuAllocation) -> float:
    """What its actor asks of Ray."""
    if allocation.owns_whole_gpus:
        return len(allocation.shares)
    if not allocation.total_gb:
        return _UNMEASURED_CHAT_FRACTION if allocation.request.prefers_idle_gpu else _UNMEASURED_EMBEDDING_FRACTION
    return math.floor(_RESOLUTION * allocation.budget_gb / allocation.total_gb + 1e-6) / _RESOLUTION


def bind_allocation(planned: GpuAllocation, gpus: Sequence[Gpu]) -> GpuAllocation:
    """The allocation on `gpus`, which Ray gave the actor in place of the planned ones."""

    def compute_budget_gb(gpu: Gpu) -> float:
        if not (gpu.total_gb and planned.total_gb):
            return planned.budget_gb
        if planned.owns_whole_gpus:
            return gpu.total_gb - gpu.used_gb
        return planned.budget_gb * min(gpu.total_gb / planned.total_gb, 1)

    return replace(planned, shares=tuple(GpuShare(gpu.id, gpu.total_gb, compute_budget_gb(gpu)) for gpu in gpus))


def exclude_reserved_gpus(
    gpus: Sequence[Gpu], nodes: Sequence[NodeStatus], allocations: Iterable[GpuAllocation]
) -> list[Gpu]:
    """Leaves out the GPUs that Ray's other users hold. Ray gives only their number, so the fullest are assumed."""
    reserved = Counter[str](
        {node.id: round(_RESOLUTION * (node.machine.gpus - node.machine.free_gpus)) for node in nodes}
    )
    our_keys = set()
    for allocation in allocations:
        reserved[allocation.machine] -= round(_RESOLUTION * compute_num_gpus(allocation))
        our_keys |= allocation.keys
    excluded_keys = set()
    for gpu in sorted(gpus, key=lambda gpu: -gpu.used_gb):
        if gpu.key not in our_keys and reserved[gpu.machine] > _RESOLUTION // 100:
            reserved[gpu.machine] -= _RESOLUTION
            excluded_keys.add(gpu.key)
    return [gpu for gpu in gpus if gpu.key not in excluded_keys]
