"""Adapters on a CPU. One kernel serves all the adapters of a step, and finds each one's arrays by address.

Each adapter is read again in every step, so at default precision LoRA's matrices are int8, with a scale for each rank.
"""

import functools
from collections.abc import Callable

import numpy as np
from numba import prange

from submeter.engine.adapters.peft_loader import MAX_LORA_RANK, AdapterModule, AdapterWeights
from submeter.engine.arrays import IndexArray
from submeter.engine.cpu.jit import Array, Tile, helper, inline, kernel
from submeter.engine.cpu.memory import allocate_pages
from submeter.engine.cpu.tiles import (
    LANES,
    broadcast_column,
    load,
    load_rows,
    prefetch,
    store,
    store_sums,
    view_address,
    zeros,
)

_MAX_MODULES = 3
_OUTPUT_OFFSET, _SIZE, _RANK, _SCALES, _LORA_A, _LORA_B = range(_FIELD_COUNT := 6)
_TASK_ROWS = 4
_PREFETCH_DISTANCE = 8192


class CpuAdapter:
    """`table` is [projection, input scaling then modules, field]. `_SCALES` is T-Few's gains or LoRA's scales."""

    page_count = 1

    def __init__(self, adapter: AdapterWeights, projection_indexes: dict[str, int], *, exact: bool) -> None:
        self.table = np.zeros((len(projection_indexes), 1 + _MAX_MODULES, _FIELD_COUNT), np.int64)
        inputs = frozenset(
            name for name, modules in adapter.modules.items() if any(module.scales_input for module in modules)
        )
        self.inputs, self.outputs = _intern_names(inputs), _intern_names(frozenset(adapter.modules) - inputs)
        entries = [
            (self.table[index, 0 if module.scales_input else module_index], module, _pack_module(module, exact))
            for name, index in projection_indexes.items()
            for module_index, module in enumerate(adapter.modules.get(name, ()), 1)
        ]
        # One buffer in the order of use, so that prefetching continues from one matrix into the next.
        byte_arrays = [array.ravel().view(np.uint8) for *_, arrays in entries for array in arrays]
        self._buffer = np.concatenate(byte_arrays, out=allocate_pages((sum(map(len, byte_arrays)),), np.uint8))
        address = self._buffer.ctypes.data
        for row, module, arrays in entries:
            row[_OUTPUT_OFFSET], row[_SIZE], row[_RANK] = (
                module.output_offset,
                arrays[-1].shape[-1],
                len(arrays[0]) * (module.gains is None),
            )
            for field, array in enumerate(arrays, _SCALES):
                row[field], address = address, address + array.nbytes
        self.address = self.table.ctypes.data


@functools.lru_cache
def _intern_names(names: frozenset[str]) -> frozenset[str]:
    """Adapters of one kind then hold the same set, and a step detects that without comparing them."""
    return names


def _pack_module(module: AdapterModule, exact: bool) -> list[Array]:
    if module.lora_a is None or module.lora_b is None:
        return [np.asarray(module.gains)]
    if exact:
        return [np.ones(len(module.lora_a), np.float32), module.lora_a, module.lora_b]
    row_scales = [
        np.maximum(np.abs(matrix).max(1, keepdims=True) / 127, 1e-18) for matrix in (module.lora_a, module.lora_b)
    ]
    quantized = [
        np.rint(matrix / scale).astype(np.int8)
        for matrix, scale in zip((module.lora_a, module.lora_b), row_scales, strict=True)
    ]
    return [(row_scales[0] * row_scales[1]).ravel(), *quantized]


def bind_adapters(
    linear: Callable[[Array, str], Array],
    projection_indexes: dict[str, int],
    adapters: list[CpuAdapter | None],
    row_starts: IndexArray,
    *,
    exact: bool,
) -> Callable[[Array, str], Array]:
    """Returns `linear` with each sequence's adapter applied to its rows. The result may overwrite its input."""
    bounds, distinct_adapters = row_starts.tolist(), set(filter(None, adapters))
    spans = [
        (first, min(first + _TASK_ROWS, end), adapter.address)
        for adapter, start, end in zip(adapters, bounds, bounds[1:], strict=False)
        if adapter
        for first in range(start, end, _TASK_ROWS)
    ]
    tasks, dtype_sample = np.array(spans, np.int64).reshape(-1, 3), np.empty(0, np.float32 if exact else np.int8)
    inputs = functools.reduce(frozenset.union, {adapter.inputs for adapter in distinct_adapters})
    outputs = functools.reduce(frozenset.union, {adapter.outputs for adapter in distinct_adapters})
    scratch = np.empty((len(tasks), _TASK_ROWS, MAX_LORA_RANK), np.float32)

    def apply_linear(x: Array, name: str) -> Array:
        if name in inputs:
            _apply_adapters(x, x, tasks, projection_indexes[name], 0, 1, dtype_sample, scratch)
        out = linear(x, name)
        if name in outputs:
            _apply_adapters(x, out, tasks, projection_indexes[name], 1, 1 + _MAX_MODULES, dtype_sample, scratch)
        return out

    return apply_linear


@inline
def _add_lora(
    zero: Tile, x: Array, out: Array, row: int, rows: int, module: Array, dtype_sample: Array, low_rank: Array
) -> None:
    """Handles as many rows as `zero` has, so that a weight is converted to float32 once for all of them."""
    start, output_size, rank, inputs = module[_OUTPUT_OFFSET], module[_SIZE], module[_RANK], x.shape[1]
    scales = view_address(module[_SCALES], (rank,), x)
    lora_a, lora_b = (
        view_address(module[_LORA_A], (rank, inputs), dtype_sample),
        view_address(module[_LORA_B], (rank, output_size), dtype_sample),
    )
    tail = inputs - inputs % LANES
    for j in range(rank):
        sums = zero
        for i in range(0, tail, LANES):
            prefetch(lora_a, (j, i + _PREFETCH_DISTANCE), 64)
            sums = sums + load_rows(x, (row, i), zero) * load(lora_a, (j, i), LANES)
        store_sums(low_rank, (0, j), sums)
        for r in range(rows):
            for i in range(tail, inputs):
                low_rank[r, j] += x[row + r, i] * np.float32(lora_a[j, i])
            low_rank[r, j] *= scales[j]
    tail = output_size - output_size % LANES
    for i in range(0, tail, LANES):
        sums = load_rows(out, (row, start + i), zero)
        for j in range(rank):
            prefetch(lora_b, (0, i * rank + j * LANES + _PREFETCH_DISTANCE), 64)
            sums = sums + broadcast_column(low_rank, (0, j), zero) * load(lora_b, (j, i), LANES)
        store(out, (row, start + i), sums)
    for r in range(rows):
        for i in range(tail, output_size):
            for j in range(rank):
                out[row + r, start + i] += low_rank[r, j] * np.float32(lora_b[j, i])


@helper
def _apply_module(
    x: Array, out: Array, row: int, end: int, module: Array, dtype_sample: Array, low_rank: Array
) -> None:
    if module[_RANK] and end - row == _TASK_ROWS:
        _add_lora(zeros(_TASK_ROWS), x, out, row, _TASK_ROWS, module, dtype_sample, low_rank)
        return
    for single_row in range(row, end):
        if module[_RANK]:
            _add_lora(zeros(1), x, out, single_row, 1, module, dtype_sample, low_rank)
        else:
            gains, values = (
                view_address(module[_SCALES], (module[_SIZE],), x),
                out[single_row, module[_OUTPUT_OFFSET] :],
            )
            for i in range(len(gains)):
                values[i] *= gains[i]


@helper
def _apply_task(
    x: Array, out: Array, task: Array, projection: int, first: int, end: int, dtype_sample: Array, low_rank: Array
) -> None:
    table = view_address(task[2], (projection + 1, 1 + _MAX_MODULES, _FIELD_COUNT), task)
    for module_index in range(first, end):
        _apply_module(x, out, task[0], task[1], table[projection, module_index], dtype_sample, low_rank)


@kernel
def _apply_adapters(
    x: Array, out: Array, tasks: Array, projection: int, first: int, end: int, dtype_sample: Array, scratch: Array
) -> None:
    """`x` is [rows, inputs], `out` [rows, outputs], and `tasks` rows of (first row, end row, table address)."""
    for index in prange(len(tasks)):
        _apply_task(x, out, tasks[index], projection, first, end, dtype_sample, scratch[index])
