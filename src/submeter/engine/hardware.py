"""Detects this machine's devices. torch is imported only when it is needed, since that takes seconds."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

from submeter.core.errors import InvalidRequest


def choose_device(requested: str) -> str:
    if requested == "auto":
        return "cuda" if _has_gpu() else "cpu"
    if requested.startswith("cuda") and not _has_gpu():
        raise InvalidRequest(
            f"`device: {requested}` needs a GPU and a CUDA build of torch. Install one, or use `auto`."
        )
    return requested


def get_memory_bytes(device_name: str, budget_gb: float) -> int:
    """Returns a GPU's free memory. For another device, returns `budget_gb` if it is set, or else all main memory."""
    if not device_name.startswith("cuda"):
        return int(budget_gb * 2**30 or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    import torch

    return int(torch.cuda.mem_get_info(device_name)[0])


def supports_cpu_kernels(device_name: str) -> bool:
    if device_name != "cpu" or platform.machine() in ("aarch64", "arm64"):
        return device_name == "cpu"
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    return all(features.get(feature) for feature in ("avx2", "f16c", "fma"))


def _has_gpu() -> bool:
    if sys.platform != "linux" or importlib.metadata.version("torch").endswith("+cpu"):
        return False
    if not any(Path(file).exists() for file in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")):
        return False
    import torch

    return torch.cuda.is_available()
