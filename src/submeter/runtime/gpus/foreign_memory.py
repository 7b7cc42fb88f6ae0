"""Separates the GPU memory of other programs from that of our replicas."""

from collections.abc import Iterable

from msgspec.structs import replace

from submeter.runtime.gpus.resources import Gpu, GpuKey


class ForeignMemoryTracker:
    """NVML reports the host's pids, which match none of ours in a container.

    So a process counts as foreign if it was there while the GPU had no allocation. Usage beyond the sum of the budgets
    counts too, which covers a program that started later and an engine that exceeds its budget.
    """

    def __init__(self) -> None:
        self._baselines: dict[GpuKey, Gpu] = {}

    def discard_baselines(self, keys: Iterable[GpuKey]) -> None:
        """For GPUs that held a replica of ours when they seemed to have no allocation."""
        for key in keys:
            self._baselines.pop(key, None)

    def annotate_gpu(self, gpu: Gpu, allocated_gb: float | None) -> Gpu:
        """Sets `foreign_gb`. `allocated_gb` is the sum of the GPU's budgets, or None if it has no allocation."""
        if allocated_gb is None:
            self._baselines[gpu.key] = gpu
            return replace(gpu, foreign_gb=gpu.used_gb)
        baseline = self._baselines.get(gpu.key, Gpu(gpu.id))
        newer_gb = sum(used_gb for pid, used_gb in gpu.used_gb_by_pid.items() if pid not in baseline.used_gb_by_pid)
        remaining_gb = min(baseline.used_gb, gpu.used_gb - newer_gb)
        return replace(gpu, foreign_gb=max(remaining_gb, gpu.used_gb - allocated_gb, 0))
