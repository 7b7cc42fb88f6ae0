"""CUDA graph capture."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def capture_graph(function: Callable[[], object], memory_pool: Any = None) -> torch.cuda.CUDAGraph:
    """Records the launches of `function`, whose kernels must be compiled. Graphs that share a pool must not overlap.

    `torch.cuda.graph` would also run the garbage collector and empty the allocator's cache for each graph.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_get_capture_stream()):
        graph.capture_begin(memory_pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    return graph


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """A pool reuses memory only among graphs that were captured on the same stream."""
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):  # cuBLAS allocates a workspace for each stream at its first use.
        torch.ones(16, 16, dtype=torch.bfloat16, device="cuda").matrix_power(2)
    stream.synchronize()
    return stream
