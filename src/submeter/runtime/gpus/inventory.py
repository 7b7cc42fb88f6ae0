"""Reads a machine's GPUs through NVML, without importing torch or creating a CUDA context."""

import contextlib
import importlib.util
import logging
import runpy
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import pynvml
from msgspec.structs import replace

from submeter.runtime.gpus.resources import Gpu

_GIB = 2**30
_MIN_CAPABILITY = (8, 0)
_CUDA_ORDER_TIMEOUT_S = 60

log = logging.getLogger(__name__)


class GpuInventory:
    """The GPUs that `environment` makes visible, in the order in which `cuda:N` counts them."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        entries = _parse_visible_devices(environment)
        try:
            with _open_nvml():
                self.gpu_ids = _resolve_gpu_ids(entries, environment)
        except pynvml.NVMLError:
            device_files = list(Path("/dev").glob("nvidia[0-9]*"))
            self.gpu_ids = tuple(map(str, range(len(device_files))) if entries is None else entries)

    def read_gpus(self) -> list[Gpu]:
        """With their memory use at this moment. It blocks."""
        if not self.gpu_ids:
            return []
        gpus = [Gpu(gpu_id, has_torch_support=read_torch_gpu_version() is not None) for gpu_id in self.gpu_ids]
        with contextlib.suppress(pynvml.NVMLError), _open_nvml():
            gpus = [_read_gpu(gpu) for gpu in gpus]
        return gpus


@cache
def read_torch_gpu_version() -> str | None:
    """The CUDA or ROCm version that the installed torch was built for. None for a CPU-only build."""
    spec = importlib.util.find_spec("torch")
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return build.get("cuda") or build.get("hip")


@contextlib.contextmanager
def _open_nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _parse_visible_devices(environment: Mapping[str, str]) -> list[str] | None:
    """None if all are visible. As in CUDA, the list ends at the first invalid entry."""
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return None
    entries = []
    for entry in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        entries.append(entry)
    return list(dict.fromkeys(entries))


def _resolve_gpu_ids(entries: list[str] | None, environment: Mapping[str, str]) -> tuple[str, ...]:
    """A CUDA index becomes NVML's index of the same GPU, and an abbreviated UUID becomes the whole one."""
    if entries == []:
        return ()
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    cuda_uuids = uuids
    # NVML counts in PCI order, and CUDA puts the fastest GPU first. They agree if all the GPUs are of one model.
    if environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len(set(map(pynvml.nvmlDeviceGetName, handles))) > 1:
        cuda_uuids = [each for each in _query_cuda_order(environment) if each in uuids] or uuids
    nvml_indexes = [str(uuids.index(each)) for each in cuda_uuids]
    gpu_ids = []
    for entry in entries or map(str, range(len(nvml_indexes))):
        if entry.isdecimal():
            matches = nvml_indexes[int(entry) :][:1]
        else:
            matches = [entry] if entry.startswith("MIG-") else [each for each in uuids if each.startswith(entry)]
        if len(matches) != 1:
            break
        gpu_ids += matches
    return tuple(gpu_ids)


def _query_cuda_order(environment: Mapping[str, str]) -> list[str]:
    command = [sys.executable, "-I", str(Path(__file__).with_name("cuda_order.py"))]
    unrestricted = {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        return subprocess.run(
            command, env=unrestricted, capture_output=True, text=True, check=True, timeout=_CUDA_ORDER_TIMEOUT_S
        ).stdout.split()
    except subprocess.SubprocessError:
        log.warning("The CUDA driver did not report its device order, so GPU indexes are read in PCI order.")
        return []


def _read_gpu(gpu: Gpu) -> Gpu:
    """Each query may be unsupported: by a MIG instance, by a GPU with unified memory, or under WSL."""
    with contextlib.suppress(pynvml.NVMLError):
        if gpu.id.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu.id))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.id)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        # Without the driver's reservation, the total is the one that CUDA reports.
        gpu = replace(gpu, total_gb=(memory.total - memory.reserved) / _GIB, used_gb=memory.used / _GIB)
        with contextlib.suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            gpu = replace(gpu, used_gb_by_pid={str(each.pid): (each.usedGpuMemory or 0) / _GIB for each in processes})
        gpu = replace(gpu, runs_kernels=_can_run_kernels(handle))
    return gpu


def _can_run_kernels(handle: Any) -> bool:
    if not (torch_version := read_torch_gpu_version()):
        return False
    if pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000 < int(torch_version.partition(".")[0]):
        return False
    if pynvml.nvmlDeviceGetUUID(handle).startswith("MIG-"):
        return True  # MIG exists only from capability 8.0.
    return tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)) >= _MIN_CAPABILITY
