"""Launches Triton kernels, or compiles them ahead of their first launch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass
class KernelLauncher:
    capability: int
    """The compute capability as one number, such as 90. It is 0 under Triton's interpreter."""
    multiprocessor_count: int
    shared_memory_bytes: int
    """The most that one thread block can use."""
    is_compile_only: bool = False

    @classmethod
    def for_device(cls, device: torch.device) -> Self:
        card = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
        """Returns the compiled kernel. `kernel` takes `USE_PDL`, and passes it to `wait_for_previous_kernel`."""
        options |= dict.fromkeys(("USE_PDL", "launch_pdl"), self.has_pdl)
        return kernel.run(*arguments, grid=grid, warmup=self.is_compile_only, enable_fp_fusion=True, **options)

    @contextmanager
    def compile_in_parallel(self) -> Iterator[None]:
        """Within the block, `launch` only queues the kernel's compilation. Its first real launch raises any error."""
        self.is_compile_only = True
        try:
            with ThreadPoolExecutor() as executor, triton.AsyncCompileMode(executor, ignore_errors=True):
                yield
        finally:
            self.is_compile_only = False


@triton.jit
def wait_for_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """Programmatic dependent launch starts a kernel while the previous one runs, which hides the launch latency.

    A kernel must call this before it writes anything, or reads anything that another kernel writes.
    """
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
