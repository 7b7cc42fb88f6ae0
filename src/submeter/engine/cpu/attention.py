"""Causal attention over the paged cache.

A task is up to `ROWS` queries that share a key/value head, which is read once for all of them. Unless the precision is
exact, queries and softmax's weights are rounded to int16, which multiplies twice as fast as floats.
"""

from itertools import pairwise

import numpy as np
from numba import prange

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.cpu.cache import KEY, VALUE, Cache, is_quantized, quantize_by_norm
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.cpu.jit import Array, Tile, helper, inline, kernel
from submeter.engine.cpu.rowwise import LOG2_E, exp2
from submeter.engine.cpu.tiles import (
    LANES,
    ROW_BYTES,
    ROWS,
    broadcast_column,
    dot,
    fetch_and_increment,
    integer_zeros,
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

Scratch = tuple[Array, Array, Array]
"""Queries and then results; scores and then weights; and either as int16."""
Layout = tuple[Array, Array, int]
"""Each row's position, each sequence's block table, and the sliding window."""
_PAIR_BYTES = 2 * LANES
_QUANTIZED_MAX = np.iinfo(np.int16).max


def plan_tasks(batch: ForwardBatch, kv_heads: int, group_size: int) -> Array:
    """Rows of (sequence, key/value head, first query, queries). Query `q` is head `q % group` of token `q // group`."""
    spans = [
        (sequence, head, first, min(ROWS, end - first))
        for sequence, (start, end) in enumerate(pairwise((batch.row_starts * group_size).tolist()))
        for head in range(kv_heads)
        for first in range(start, end, ROWS)
    ]
    return np.array(spans, np.int64)


@inline
def _compute_scores(zero: Tile, scratch: Scratch, cache: Cache, blocks: Array, head: int, start: int, end: int) -> None:
    (queries, scores, quantized), (keys, _, scales) = scratch, cache
    for position in range(start, end, LANES):
        block, token = blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
        next_block = blocks[min(position + BLOCK_SIZE, end - 1) // BLOCK_SIZE]
        total = zero
        if is_quantized(cache):
            sums = integer_zeros(zero)
            prefetch(scales, (next_block, head, KEY, token), ROW_BYTES)
            prefetch(scales, (next_block, head, VALUE, token), ROW_BYTES)
            for i in range(keys.shape[2]):
                prefetch(keys, (next_block, head, i, 2 * token), ROW_BYTES)
                sums = dot(sums, quantized, (0, 2 * i), keys, (block, head, i, 2 * token))
            total = (
                to_floats(sums)
                * load(scales, (block, head, KEY, token), LANES)
                * broadcast_column(queries, (0, 0), zero)
            )
        else:
            for i in range(keys.shape[2]):
                prefetch(keys, (next_block, head, i, token), ROW_BYTES)
                total = total + broadcast_column(queries, (0, i), zero) * load(keys, (block, head, i, token), LANES)
        store(scores, (0, position), total)


@helper
def _exponentiate(scores: Array, row: int, start: int, end: int, first: int, last: int) -> np.float32:
    """Writes softmax's numerators for the tokens `first` to `last`, and zero for the others. Returns their sum."""
    end += -end % BLOCK_SIZE
    scores[row, start:first] = -np.inf
    scores[row, last + 1 : end] = -np.inf
    maxima = load(scores, (row, start), LANES)
    for position in range(start, end, LANES):
        maxima = maximum(maxima, load(scores, (row, position), LANES))
    max_score, total = lane_max(maxima), zeros(1)
    for position in range(start, end, LANES):
        weights = exp2(load(scores, (row, position), LANES) - max_score)
        store(scores, (row, position), weights)
        total = total + weights
    return lane_sum(total)  # type: ignore[no-any-return]


@helper
def _quantize_weights(scratch: Scratch, rows: int, position: int, scales: Array, block: int, head: int) -> None:
    """Folds the values' scales into one block's weights. Each row's own scale replaces its first weight."""
    _, weights, quantized = scratch
    value_scales = load(scales, (block, head, VALUE, 0), BLOCK_SIZE)
    for row in range(rows):
        # A block may still hold an earlier sequence's NaN past its end, which `maximum` drops.
        scaled = maximum(load(weights, (row, position), BLOCK_SIZE) * value_scales, 0)
        weights[row, position] = scale = max(lane_max(scaled), np.float32(1e-30)) * np.float32(1 / _QUANTIZED_MAX)
        store(quantized, (row, position), round_to_nearest(scaled * (np.float32(1) / scale)))


@inline
def _accumulate_values(
    zero: Tile, scratch: Scratch, cache: Cache, blocks: Array, head: int, start: int, end: int
) -> None:
    (out, weights, quantized), (_, values, _) = scratch, cache
    for i in range(0, values[0, 0].size // BLOCK_SIZE, LANES):
        total = zero
        for position in range(start, end, BLOCK_SIZE):
            block, tokens = blocks[position // BLOCK_SIZE], min(BLOCK_SIZE, end - position)
            next_block = blocks[min(position + BLOCK_SIZE, end - 1) // BLOCK_SIZE]
            if is_quantized(cache):
                sums = integer_zeros(zero)
                for pair in range((tokens + 1) // 2):
                    prefetch(values, (next_block, head, pair, 2 * i), _PAIR_BYTES)
                    sums = dot(sums, quantized, (0, position + 2 * pair), values, (block, head, pair, 2 * i))
                total = total + to_floats(sums) * broadcast_column(weights, (0, position), zero)
            else:
                for token in range(tokens):
                    prefetch(values, (next_block, head, token, i), ROW_BYTES)
                    value = load(values, (block, head, token, i), LANES)
                    total = total + broadcast_column(weights, (0, position + token), zero) * value
        store(out, (0, i), total)


@inline
def _attend_tile(
    zero: Tile, task: Array, qkv: Array, layout: Layout, cache: Cache, scratch: Scratch, out: Array
) -> None:
    sequence, head, first, count = task[0], task[1], task[2], task[3]
    positions, blocks, window = layout
    (keys, _, scales), (vectors, scores, quantized) = cache, scratch
    head_dim = keys[0, 0].size // BLOCK_SIZE
    group_size = out.shape[1] // head_dim // keys.shape[1]
    scale = np.float32(LOG2_E / np.sqrt(head_dim))
    for row in range(count):
        token, group_index = divmod(first + row, group_size)
        query = qkv[token, (head * group_size + group_index) * head_dim :]
        if is_quantized(cache):
            vectors[row, 0] = scale * quantize_by_norm(
                qkv, token, (head * group_size + group_index) * head_dim, head_dim
            )
            for i in range(head_dim):
                quantized[row, i] = query[i]
        else:
            for i in range(head_dim):
                vectors[row, i] = query[i] * scale
    start = max(positions[first // group_size] + 1 - window, 0) // BLOCK_SIZE * BLOCK_SIZE
    end = positions[(first + count - 1) // group_size] + 1
    _compute_scores(zero, scratch, cache, blocks[sequence], head, start, end)
    for row in range(count):
        last = positions[(first + row) // group_size]
        vectors[row, -1] = _exponentiate(scores, row, start, end, max(last + 1 - window, 0), last)
    if is_quantized(cache):
        for position in range(start, end, BLOCK_SIZE):
            _quantize_weights(scratch, count, position, scales, blocks[sequence, position // BLOCK_SIZE], head)
    _accumulate_values(zero, scratch, cache, blocks[sequence], head, start, end)
    for row in range(count):
        token, group_index = divmod(first + row, group_size)
        result, inverse_sum = (
            out[token, (head * group_size + group_index) * head_dim :],
            np.float32(1) / vectors[row, -1],
        )
        for i in range(head_dim):
            result[i] = vectors[row, i] * inverse_sum


@helper
def _run_tasks(
    task_counter: Array, tasks: Array, qkv: Array, layout: Layout, cache: Cache, scratch: Scratch, out: Array
) -> None:
    while True:
        index = fetch_and_increment(task_counter)
        if index >= len(tasks):
            return
        task = tasks[index]
        if task[3] > 3:
            _attend_tile(zeros(ROWS), task, qkv, layout, cache, scratch, out)
        elif task[3] > 1:
            _attend_tile(zeros(3), task, qkv, layout, cache, scratch, out)
        else:
            _attend_tile(zeros(1), task, qkv, layout, cache, scratch, out)


@kernel
def attend(qkv: Array, tasks: Array, layout: Layout, cache: Cache, scratch: Scratch) -> Array:
    """`qkv` is [rows, (heads + 2 x kv_heads) x head_dim]. Returns [rows, heads x head_dim].

    `scratch` has a slice for each thread. Tasks differ in length, so threads take them one at a time.
    """
    (positions, blocks, window), (keys, values, scales), (vectors, scores, quantized) = layout, cache, scratch
    out = np.empty((len(qkv), qkv.shape[1] - 2 * keys[0].size // BLOCK_SIZE), np.float32)
    task_counter = np.zeros(1, np.int64)
    for thread in prange(len(scores)):
        thread_scratch = vectors[thread], scores[thread], quantized[thread]
        _run_tasks(task_counter, tasks, qkv, (positions, blocks, window), (keys, values, scales), thread_scratch, out)
    return out
