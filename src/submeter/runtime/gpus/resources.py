"""What a GPU offers, what a replica requests, and what it is allocated."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from msgspec import Struct

UNLIMITED_GB = 1e6
"""Stands for infinity, which JSON cannot carry."""
VLLM_DEFAULT_UTILIZATION = 0.92
VLLM_UNKNOWN_MINIMUM_GB = 4
"""The `minimum_gb` of a vLLM model whose size is unknown."""

type GpuKey = tuple[str, str]
"""A `machine` and a GPU's `id` there."""


class Gpu(Struct, frozen=True):
    id: str
    """Its value in `CUDA_VISIBLE_DEVICES`, under `CUDA_DEVICE_ORDER=PCI_BUS_ID`."""
    total_gb: float = 0
    """0 if NVML cannot report it. Such a GPU is shared without budgets."""
    used_gb: float = 0
    used_gb_by_pid: dict[str, float] = {}
    foreign_gb: float = 0
    """The part of `used_gb` that no budget covers. The allocator derives it."""
    has_torch_support: bool = True
    """Whether the machine's torch is a GPU build."""
    runs_kernels: bool = False
    """Whether its compute capability and driver suffice for the built-in engine's kernels."""
    machine: str = ""

    @property
    def key(self) -> GpuKey:
        return self.machine, self.id

    @property
    def usable_gb(self) -> float:
        return self.total_gb - self.foreign_gb


class GpuRequest(Struct, frozen=True, kw_only=True):
    """The three amounts of memory apply to each of its GPUs."""

    model_name: str
    minimum_gb: float
    """With less, it cannot start."""
    sufficient_gb: float
    """With this much, it works well in any precision that it may fall back to."""
    preferred_gb: float
    """More would go unused."""
    max_fraction: float | None = None
    """Caps all three at this fraction of a GPU's total memory. With an unlimited `minimum_gb`, it is the budget."""
    gpu_count: int = 1
    device_index: int | None = None
    """The N of `device: cuda:N`."""
    needs_torch: bool = False
    """It gets no GPU of a machine whose torch is a CPU-only build."""
    prefers_idle_gpu: bool = True
    """It prefers an idle GPU. Built-in embedding replicas are small, and prefer one that is in use."""
    dedicated: bool = False
    """It shares no GPU with another dedicated replica, and takes all the memory that is left."""
    exclusive: bool = False
    """It shares no GPU with any replica."""

    @property
    def is_fixed(self) -> bool:
        """Whether it asks for one exact amount, as with `gpu_memory_gb`."""
        return self.minimum_gb == self.preferred_gb < UNLIMITED_GB


class GpuShare(Struct, frozen=True):
    gpu_id: str
    total_gb: float
    budget_gb: float
    """0 if `total_gb` is unknown and the operator set no budget."""


class GpuAllocation(Struct, frozen=True):
    request: GpuRequest
    machine: str
    shares: tuple[GpuShare, ...]
    owns_whole_gpus: bool = False
    """It has its GPUs to itself, with all their free memory."""

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        return tuple(share.gpu_id for share in self.shares)

    @property
    def keys(self) -> set[GpuKey]:
        return {(self.machine, share.gpu_id) for share in self.shares}

    @property
    def budget_gb(self) -> float:
        """On each of its GPUs."""
        return min(share.budget_gb for share in self.shares)

    @property
    def total_gb(self) -> float:
        """Of its largest GPU, so that `budget_gb / total_gb` is within its budget on each."""
        return max(share.total_gb for share in self.shares)


def build_device_settings(device: str, allocation: GpuAllocation | None) -> dict[str, Any]:
    """For a worker's or a trainer's spec. Its process sees only the allocated GPU, so `cuda:N` loses its index."""
    return (
        {"device": device.partition(":")[0], "gpu_memory_gb": allocation.budget_gb}
        if allocation
        else {"device": device}
    )


class LeasePhase(Enum):
    """The reconciler sets it."""

    ACTIVE = auto()
    SUPERSEDED = auto()
    """The replica serves only until its replacement is ready."""
    RETIRING = auto()
    """The replica is finishing its requests."""


@dataclass(eq=False)
class GpuLease:
    """What one replica and the allocator tell each other, across all of the replica's allocations."""

    for_training: bool = False
    exclusive: bool = False
    """If it is dedicated, it does not share its GPUs with the operator's replicas."""
    phase: LeasePhase = LeasePhase.ACTIVE
    displaced: bool = False
    """Set by the allocator while another replica waits for this one's memory."""
    on_displaced: Callable[[], None] = lambda: None
