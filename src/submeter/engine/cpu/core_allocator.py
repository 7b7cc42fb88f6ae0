"""Divides this machine's cores among the workers that are running a step.

Threads that synchronize after every kernel become very slow when they outnumber the cores. So each worker marks itself
busy in shared memory, and runs its next step on its share of the cores. Only workers on the same cores count.
"""

import math
import mmap
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MAX_THREADS = 32
_SLOT_COUNT = 1024
_RELEASE_DELAY_S = 0.005
_STEP_TIMEOUT_S = 10
"""A worker that dies in a step stops counting as busy after this long."""


class CoreAllocator:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / f"cores-{platform.node()}").open("a+b") as file:
            file.truncate(16 * _SLOT_COUNT)
            self._busy_until, self._lowest_core = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float64).reshape(2, -1)
        self._slot, self._cpu_quota = os.getpid() % _SLOT_COUNT, _read_cpu_quota()

    @contextmanager
    def reserve_cores(self) -> Iterator[int]:
        """Yields the number of threads to use. The server may have changed this worker's affinity since last time."""
        now, cores = time.time(), _get_affinity()
        self._busy_until[self._slot], self._lowest_core[self._slot] = now + _STEP_TIMEOUT_S, min(cores)
        busy_count = sum(core in cores for core in self._lowest_core[self._busy_until > now].tolist())
        try:
            yield min(max(min(len(cores), self._cpu_quota) // max(busy_count, 1), 1), MAX_THREADS)
        finally:
            self._busy_until[self._slot] = time.time() + _RELEASE_DELAY_S


def count_usable_cores() -> int:
    return min(len(_get_affinity()), _read_cpu_quota())


def _get_affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _read_cpu_quota() -> int:
    """Returns the container's CPU time limit, in cores."""
    path = Path("/sys/fs/cgroup/cpu.max")
    quota, period = path.read_text().split() if path.exists() else ("max", "")
    return sys.maxsize if quota == "max" else math.ceil(int(quota) / int(period))
