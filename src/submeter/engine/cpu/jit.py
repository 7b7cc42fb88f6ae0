"""How kernels are compiled, and the arrays that they work on."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import extending, njit
from numpy.typing import NDArray

Array = NDArray[Any]
Tile = Any

# Only fused multiply-add is allowed. Sums keep their order, so a row's result does not depend on its batch.
_COMMON_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}}
_INTERNAL_OPTIONS = {**_COMMON_OPTIONS, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """An entry point: threaded over its `prange` loops alone, releases the GIL, and cached on disk."""
    only_loops = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "fusion"), False)
    return cast(Function, njit(function, parallel=only_loops, nogil=True, cache=True, **_COMMON_OPTIONS))


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A part of a kernel. It cannot allocate, so it needs no reference counting."""
    return cast(Function, njit(function, **_INTERNAL_OPTIONS))


def _allocating[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, extending.register_jitable(function))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper that takes or returns tiles, which must stay in registers."""
    return cast(Function, njit(function, forceinline=True, **_INTERNAL_OPTIONS))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM. Its definition is given the types of the arguments, and sees constants."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


@_allocating
def allocate_aligned(rows: int, columns: int) -> Array:
    """`np.empty` that starts on a cache line."""
    buffer = np.empty(rows * columns + 16, np.float32)
    start = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[start : start + rows * columns].reshape((rows, columns))
