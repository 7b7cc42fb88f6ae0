"""Allocates the kernels' key/value cache and scratch buffers."""

import contextlib
import math
import mmap
from typing import Any

import numba
import numpy as np

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.cpu.attention import Scratch
from submeter.engine.cpu.cache import Cache
from submeter.engine.cpu.jit import Array
from submeter.engine.cpu.tiles import LANES, ROWS


def allocate_cache(block_count: int, num_heads: int, head_dim: int, *, exact: bool) -> Cache:
    interleave = 1 if exact else 2
    keys = allocate_pages(
        (block_count, num_heads, head_dim // interleave, BLOCK_SIZE * interleave), np.float32 if exact else np.int16
    )
    channels = head_dim + -head_dim % LANES
    values = allocate_pages(
        (block_count, num_heads, BLOCK_SIZE // interleave, channels * interleave), np.float32 if exact else np.int8
    )
    return keys, values, allocate_pages((block_count, num_heads, 2, BLOCK_SIZE), np.float32)


def allocate_scratch(head_dim: int, block_count: int) -> Scratch:
    # Rows are an odd number of cache lines long, so that they do not compete for the same cache sets.
    lengths = (head_dim + -head_dim % LANES + 16, block_count * BLOCK_SIZE + 16)
    vectors, scores = (allocate_pages((numba.get_num_threads(), ROWS, length), np.float32) for length in lengths)
    return vectors, scores, allocate_pages((len(scores), ROWS, max(head_dim, block_count * BLOCK_SIZE) + 32), np.int16)


def allocate_pages(shape: tuple[int, ...], dtype: Any) -> Array:
    """Returns aligned zeros, which use physical memory only once they are written."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages are a Linux option.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)
