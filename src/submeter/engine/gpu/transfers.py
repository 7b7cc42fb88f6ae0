"""Copies between host and device that do not wait for the device. Under Triton's interpreter the device is the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pin_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """torch keeps the pinned copy from being reused until the transfers that read it have ended."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    return pin_array(array, device).to(device, non_blocking=True)


def start_download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Queues copies of `tensors`. The returned function waits for them, and returns each as nested lists."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    event = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait_for_download() -> list[Any]:
        if event:
            event.synchronize()
        return [copy.tolist() for copy in copies]

    return wait_for_download
