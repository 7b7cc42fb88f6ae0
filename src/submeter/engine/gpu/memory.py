"""Keeps a worker process within its budget of GPU memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from submeter.core.errors import InvalidRequest
from submeter.core.worker import CUDA_CONTEXT_GB

GIB = 2**30
CONTEXT_BYTES = CUDA_CONTEXT_GB * GIB
_DEFAULT_FRACTION = 0.9


def get_cuda_device(device_name: str) -> torch.device:
    return torch.device("cuda", torch.device(device_name).index or 0)


def limit_gpu_memory(device_name: str, budget_gb: float) -> int:
    """Selects the device for this thread, caps torch's allocator, and returns the cap in bytes.

    An allocation past the cap fails in this process, so it cannot take a neighbour's memory. A `budget_gb` of 0 stands
    for most of the free memory.
    """
    torch.cuda.set_device(device := get_cuda_device(device_name))
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    available_bytes = free_bytes + torch.cuda.memory_reserved(device)
    if budget_gb:
        limit_bytes = min(budget_gb * GIB - CONTEXT_BYTES, available_bytes - CONTEXT_BYTES / 2)
    else:
        limit_bytes = _DEFAULT_FRACTION * available_bytes
    limit_bytes = max(int(limit_bytes), 0)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / total_bytes, device)
    return limit_bytes


def is_out_of_memory(error: BaseException) -> bool:
    """The driver and cuBLAS report it as a plain RuntimeError, and only torch's allocator has a type for it."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED"))


@contextmanager
def report_out_of_memory(device_name: str) -> Iterator[None]:
    """Replaces an out-of-memory error on `device_name` with one that an operator can act on."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        reserved_gb = torch.cuda.memory_reserved(get_cuda_device(device_name)) / GIB
        raise InvalidRequest(
            f"The worker ran out of GPU memory after it had allocated {reserved_gb:.1f} GiB. Raise the model's "
            "`gpu_memory_gb`, free memory on the GPU, or choose a smaller model.",
            code="out_of_gpu_memory",
        ) from None
