"""Matrix products on weights packed in panels of `LANES` outputs, and the packing itself.

For int8, each group of 64 inputs is first rotated by a Hadamard matrix, in the weights and the activations alike.
The product is unchanged, but an outlier is spread over its group. Each group of each row then has its own scale,
so one token never affects the rounding of another.
"""

import numpy as np
from numba import prange

from submeter.engine.cpu.jit import Array, Tile, allocate_aligned, helper, inline, kernel
from submeter.engine.cpu.tiles import (
    ACTIVATION_DTYPE,
    BFLOAT16,
    DOT_DEPTH,
    LANES,
    ROW_BYTES,
    ROWS,
    broadcast_column,
    dot,
    hadamard,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    round_to_nearest,
    store,
    to_floats,
    zeros,
)

GROUP_SIZE = 64
_QUANTIZED_MAX = np.iinfo(ACTIVATION_DTYPE).max
_ZERO_POINT = 128
"""Weights are stored unsigned, as the dot product instruction requires, with this offset."""
_STEP_BYTES = DOT_DEPTH * LANES
_GROUP_STEPS = GROUP_SIZE // DOT_DEPTH
_PREFETCH_DISTANCE = 4096 // _STEP_BYTES


def _split_panels(matrix: Array) -> Array:
    """Reshapes [outputs, inputs] to [panel, lane, input], padded with zeros."""
    padded = np.pad(matrix, ((0, -matrix.shape[0] % LANES), (0, -matrix.shape[1] % GROUP_SIZE)))
    return padded.reshape(-1, LANES, padded.shape[1])


def pack_floats(matrix: Array) -> Array:
    return np.ascontiguousarray(_split_panels(matrix).transpose(0, 2, 1))


def pack_int8(matrix: Array) -> tuple[Array, Array]:
    """Returns bytes as [panel, input step, lane x depth] and scales as [panel, group, lane]."""
    panels = _split_panels(matrix)
    signs = (-1.0) ** np.bitwise_count(np.arange(GROUP_SIZE)[:, None] & np.arange(GROUP_SIZE))
    groups = (panels.reshape(-1, GROUP_SIZE) @ (signs / GROUP_SIZE).astype(np.float32)).reshape(
        len(panels), LANES, -1, GROUP_SIZE
    )
    exact_scales = np.maximum(np.abs(groups).max(-1, keepdims=True) / 127, 1e-30)
    scale_bits = (exact_scales.view(np.uint32) + 0xFFFF) >> 16  # Rounded up, so that no weight overflows.
    quantized = (np.rint(groups / (scale_bits << 16).view(np.float32)) + _ZERO_POINT).astype(np.uint8)
    steps = (
        quantized.reshape(len(panels), LANES, -1, DOT_DEPTH).transpose(0, 2, 1, 3).reshape(len(panels), -1, _STEP_BYTES)
    )
    return np.ascontiguousarray(steps), np.ascontiguousarray(scale_bits[..., 0].transpose(0, 2, 1), BFLOAT16)


@helper
def _quantize_row(x: Array, row: int, values: Array, scales: Array, offsets: Array) -> None:
    for group in range(scales.shape[1]):
        rotated = hadamard(load(x, (row, group * GROUP_SIZE), GROUP_SIZE))
        scale = max(lane_max(maximum(rotated, 0 - rotated)), np.float32(1e-30)) / np.float32(_QUANTIZED_MAX)
        quantized = round_to_nearest(rotated * (np.float32(1) / scale))
        store(values, (row, group * GROUP_SIZE), quantized)
        scales[row, group] = scale
        offsets[row, group] = -_ZERO_POINT * np.int32(lane_sum(quantized))


@inline
def _multiply_int8_tile(
    total: Tile, x: tuple[Array, Array, Array], row: int, weights: Array, weight_scales: Array, panel: int, out: Array
) -> None:
    """A panel's later tiles each prefetch a part of the next panel, so that its first tile does not wait for memory."""
    values, scales, offsets = x
    for group in range(scales.shape[1]):
        if row > ROWS:
            prefetch(weights, (panel + 1, group * _GROUP_STEPS + row // ROWS % _GROUP_STEPS, 0), _STEP_BYTES)
        sums = broadcast_column(offsets, (row, group), total)
        for step in range(group * _GROUP_STEPS, (group + 1) * _GROUP_STEPS):
            prefetch(weights, (panel, step + _PREFETCH_DISTANCE, 0), _STEP_BYTES)
            sums = dot(sums, values, (row, step * DOT_DEPTH), weights, (panel, step, 0))
        scaled = to_floats(sums) * load(weight_scales, (panel, group, 0), LANES)
        total = total + scaled * broadcast_column(scales, (row, group), total)
    store(out, (row, panel * LANES), total)


@helper
def _multiply_int8_rows(
    x: tuple[Array, Array, Array], row: int, weights: Array, scales: Array, panel: int, out: Array
) -> None:
    remaining_rows = len(out) - row
    for row_offset in range(min(remaining_rows, ROWS)):
        prefetch(out, (row + row_offset, panel * LANES), ROW_BYTES)
    if remaining_rows >= ROWS:
        _multiply_int8_tile(zeros(ROWS), x, row, weights, scales, panel, out)
        return
    if remaining_rows & 4:
        _multiply_int8_tile(zeros(4), x, row, weights, scales, panel, out)
    if remaining_rows & 2:
        _multiply_int8_tile(zeros(2), x, row + (remaining_rows & 4), weights, scales, panel, out)
    if remaining_rows & 1:
        _multiply_int8_tile(zeros(1), x, row + (remaining_rows & 6), weights, scales, panel, out)


@kernel
def int8_matmul(x: Array, weights: Array, weight_scales: Array) -> Array:
    """`x` is [rows, inputs], and the weights are from `pack_int8`. Returns [rows, panels x LANES]."""
    rows, groups = len(x), x.shape[1] // GROUP_SIZE
    values = np.empty(x.shape, ACTIVATION_DTYPE)
    scales = np.empty((rows, groups), np.float32)
    offsets = np.empty((rows, groups), np.int32)
    for row in prange(rows):
        _quantize_row(x, row, values, scales, offsets)
    out = allocate_aligned(rows, len(weights) * LANES)
    tiles = -(-rows // ROWS)
    for task in prange(len(weights) * tiles):
        panel, tile = divmod(int(np.int64(task)), tiles)
        _multiply_int8_rows((values, scales, offsets), tile * ROWS, weights, weight_scales, panel, out)
    return out


@inline
def _multiply_float_tile(total: Tile, x: Array, row: int, weights: Array, panel: int, out: Array) -> None:
    for i in range(x.shape[1]):
        prefetch(weights, (panel, i + 2 * _PREFETCH_DISTANCE, 0), _STEP_BYTES)
        total = total + broadcast_column(x, (row, i), total) * load(weights, (panel, i, 0), LANES)
    store(out, (row, panel * LANES), total)


@helper
def _multiply_float_rows(x: Array, row: int, weights: Array, panel: int, out: Array) -> None:
    if len(out) - row >= ROWS:
        _multiply_float_tile(zeros(ROWS), x, row, weights, panel, out)
    else:
        for single_row in range(row, len(out)):
            _multiply_float_tile(zeros(1), x, single_row, weights, panel, out)


@kernel
def float_matmul(x: Array, weights: Array) -> Array:
    """`x` is [rows, inputs], and `weights` [panels, inputs, LANES]. Returns [rows, panels x LANES]."""
    out = allocate_aligned(len(x), len(weights) * LANES)
    tiles = -(-len(x) // ROWS)
    for task in prange(len(weights) * tiles):
        panel, tile = divmod(int(np.int64(task)), tiles)
        _multiply_float_rows(x, tile * ROWS, weights, panel, out)
    return out
