"""This machine's cores, GPUs and memory: who holds which, and what is left for the operator's replicas."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

import psutil

from submeter.core.resources import Allotment, Need
from submeter.runtime.gpus.inventory import GpuInventory
from submeter.runtime.gpus.resources import GpuAllocation


class Machine:
    def __init__(self, environment: Mapping[str, str]) -> None:
        process = psutil.Process()
        self._pins = hasattr(process, "cpu_affinity")
        cores = process.cpu_affinity() if self._pins else range(psutil.cpu_count() or 1)
        self.gpu_inventory = GpuInventory(environment)
        self.whole = Allotment(tuple(cores), self.gpu_inventory.gpu_ids, psutil.virtual_memory().total / 2**30)
        self._held: list[Allotment] = []
        self._floating: set[int] = set()
        self._freed = asyncio.Event()

    @property
    def free(self) -> Allotment:
        cores = {core for held in self._held for core in held.cores}
        gpus = {gpu for held in self._held for gpu in held.gpus}
        return Allotment(
            tuple(core for core in self.whole.cores if core not in cores),
            tuple(gpu for gpu in self.whole.gpus if gpu not in gpus),
            self.whole.memory_gb - sum(held.memory_gb for held in self._held),
        )

    @contextlib.asynccontextmanager
    async def hold(
        self, need: Need, gpu_ids: tuple[str, ...], waiting: Callable[[str], None]
    ) -> AsyncIterator[Allotment]:
        """Waits until it fits, and tells `waiting` what is missing. It takes the highest cores, and `gpu_ids`."""
        while missing := shortfall(need, self.free.size):
            waiting(missing)
            await self._freed.wait()
        self._held.append(held := Allotment(self.free.cores[-need.cpus :], gpu_ids, need.memory_gb))
        self._changed()
        try:
            yield held
        finally:
            self._held.remove(held)
            self._changed()

    def build_gpu_environment(self, allocation: GpuAllocation | None) -> dict[str, str]:
        """Hides all other GPUs from a child process. Accelerators that the inventory does not know stay visible."""
        visible_devices = ",".join(allocation.gpu_ids if allocation else ())
        return {"CUDA_VISIBLE_DEVICES": visible_devices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if self.whole.gpus else {}

    @contextlib.contextmanager
    def confine(self, pid: int, allotment: Allotment | None) -> Iterator[None]:
        """Keeps a process on its own cores or, with none, on those that nobody holds."""
        self._pin(pid, allotment.cores if allotment else self.free.cores)
        self._floating |= set() if allotment else {pid}
        try:
            yield
        finally:
            self._floating.discard(pid)

    def _changed(self) -> None:
        for pid in self._floating:
            self._pin(pid, self.free.cores)
        self._freed.set()
        self._freed = asyncio.Event()

    def _pin(self, pid: int, cores: tuple[int, ...]) -> None:
        """Each thread has its own setting."""
        for process in family(pid) if self._pins else ():
            with contextlib.suppress(psutil.Error):
                for thread in process.threads():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        psutil.Process(thread.id).cpu_affinity(list(cores or self.whole.cores))


def family(pid: int) -> list[psutil.Process]:
    """A process and all that descend from it."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def unit_shape(machine: Need) -> dict[str, Any]:
    """One GPU if there are any, or else one core, with its share of the rest."""
    parts = machine.gpus or machine.cpus
    return {
        "cpus": max(machine.cpus // parts, 1),
        "gpus": int(bool(machine.gpus)),
        "memory_gb": math.floor(10 * machine.memory_gb / parts) / 10,
    }


def shortfall(need: Sequence[float], free: Sequence[float]) -> str:
    left = [round(amount, 6) for amount in free]
    kinds = zip(("cores", "GPUs", "GB of memory"), need, left, strict=True)
    lacks = [f"{what}: {wanted:g} needed, {round(there, 1):g} free" for what, wanted, there in kinds if wanted > there]
    return f"A replica is waiting for room ({'; '.join(lacks)})." if lacks else ""
