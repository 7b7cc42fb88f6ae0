"""Causal attention over the paged cache.

The host divides a step into tiles. A tile is some consecutive tokens of one sequence, with all the query heads that
share a key/value head, so each page is read once for the whole group. A decode row's context is split over several
tiles, so that few or uneven sequences still fill the GPU, and a second kernel merges their results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from submeter.engine.gpu.kernels.kv_cache import BLOCK_SIZE, LayerCache, Queries
from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel

TILE_FIELD_COUNT = tl.constexpr(6)
"""First row, row count, offset of the sequence's block table, first position, split index and split count."""


class AttentionConfig(NamedTuple):
    block_m: int
    num_warps: int
    num_stages: int

    def count_tile_tokens(self, group_size: int) -> int:
        """`group_size` is the number of query heads for each key/value head."""
        return self.block_m // group_size


class TileList(NamedTuple):
    tiles: Tensor
    """[capacity, TILE_FIELD_COUNT]"""
    tile_count: Tensor
    """One integer. It is on the device because it changes between replays of a CUDA graph."""
    program_count: int
    """The launch grid's size. A program takes every `program_count`-th tile."""
    row_starts: Tensor | None
    """For decode tiles: row `i` owns the tiles from `row_starts[i]` up to `row_starts[i + 1]`."""


@triton.jit
def _attend_pages(
    accumulator: tl.tensor, total: tl.tensor, maximum: tl.tensor, queries: tl.tensor, query_scales: tl.tensor,
    positions: tl.tensor, last_position: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor,
    cache_scale_ptr: tl.tensor, block_table_ptr: tl.tensor, first_page: tl.tensor, end_page: tl.tensor,
    KV_HEADS: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr, IS_MASKED: tl.constexpr,
    HALF_DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Continues an online softmax, in base 2. Slots past `last_position` may hold another sequence's NaN."""
    lanes, tokens = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_SIZE)
    for index in range(first_page, end_page):
        page = tl.load(block_table_ptr + index).to(tl.int64) * KV_HEADS + tl.program_id(0)
        page_offset, key_positions = page * BLOCK_SIZE * BLOCK_D, tokens + index * BLOCK_SIZE
        scores = tl.dot(queries, tl.load(key_ptr + page_offset + tokens[None, :] * BLOCK_D + lanes[:, None]))
        if cache_scale_ptr is not None:
            scores = scores.to(tl.float32) * tl.load(cache_scale_ptr + 2 * page * BLOCK_SIZE + tokens)[None, :]
        if IS_MASKED:
            is_visible = key_positions[None, :] <= positions[:, None]
            if WINDOW is not None:
                is_visible &= key_positions[None, :] > positions[:, None] - WINDOW
            scores = tl.where(is_visible, scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * query_scales)
        weights = tl.exp2(scores * query_scales[:, None] - new_maximum[:, None])
        correction = tl.exp2(maximum - new_maximum)
        total, maximum = total * correction + tl.sum(weights, 1), new_maximum
        accumulator *= correction[:, None]
        if cache_scale_ptr is not None:
            value_scales = tl.load(cache_scale_ptr + (2 * page + 1) * BLOCK_SIZE + tokens)
            if IS_MASKED:
                value_scales = tl.where(key_positions <= last_position, value_scales, 0.0)
            weights *= value_scales[None, :]
            values = tl.load(value_ptr + page_offset + lanes[None, :] * BLOCK_SIZE + tokens[:, None])
        else:
            value_ptrs = value_ptr + page_offset + tokens[:, None] * BLOCK_D + lanes[None, :]
            values = tl.load(value_ptrs, (key_positions <= last_position)[:, None], 0.0)
        accumulator = tl.dot(weights.to(HALF_DTYPE), values.to(HALF_DTYPE), accumulator)
    return accumulator, total, maximum


@triton.jit
def _attention_kernel(
    query_ptr: tl.tensor, query_scale_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor,
    cache_scale_ptr: tl.tensor, block_tables_ptr: tl.tensor, tile_ptr: tl.tensor, tile_count_ptr: tl.tensor,
    output_ptr: tl.tensor, log_sum_ptr: tl.tensor, softmax_scale: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, WINDOW: tl.constexpr,
    HALF_DTYPE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes [rows, HEADS, HEAD_DIM]. With `log_sum_ptr` it writes partial results, [tiles, HEADS, HEAD_DIM]."""
    wait_for_previous_kernel(USE_PDL)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    members, lanes = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    tokens, heads = members // GROUP, tl.program_id(0) * GROUP + members % GROUP
    for tile in range(tl.program_id(1), tl.load(tile_count_ptr), tl.num_programs(1)):
        fields = tile_ptr + tile * TILE_FIELD_COUNT
        first_row, row_count, block_table_ptr = (
            tl.load(fields),
            tl.load(fields + 1),
            block_tables_ptr + tl.load(fields + 2),
        )
        first_position, split_index, split_count = tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5)
        in_bounds, head_rows = tokens < row_count, (first_row + tokens) * HEADS + heads
        queries = tl.load(query_ptr + head_rows[:, None] * BLOCK_D + lanes[None, :], in_bounds[:, None], 0)
        query_scales = tl.full((BLOCK_M,), softmax_scale, tl.float32)
        if query_scale_ptr is not None:
            query_scales *= tl.load(query_scale_ptr + head_rows, in_bounds, 1.0)
        last_position = first_position + row_count - 1
        first_page, end_page = 0, last_position // BLOCK_SIZE + 1
        if WINDOW is not None:
            first_page = tl.maximum(first_position - WINDOW + 1, 0) // BLOCK_SIZE

        accumulator = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        total, maximum = tl.zeros((BLOCK_M,), tl.float32), tl.full((BLOCK_M,), -1e30, tl.float32)
        if log_sum_ptr is not None:
            page_count = end_page - first_page
            end_page = first_page + page_count * (split_index + 1) // split_count
            first_page += page_count * split_index // split_count
        elif WINDOW is None:  # The pages before the tile's first token need no mask.
            first_page = first_position // BLOCK_SIZE
            accumulator, total, maximum = _attend_pages(
                accumulator, total, maximum, queries, query_scales, first_position + tokens, last_position, key_ptr,
                value_ptr, cache_scale_ptr, block_table_ptr, 0, first_page, KV_HEADS, BLOCK_D, WINDOW, False,
                HALF_DTYPE,
            )  # fmt: skip
        accumulator, total, maximum = _attend_pages(
            accumulator, total, maximum, queries, query_scales, first_position + tokens, last_position, key_ptr,
            value_ptr, cache_scale_ptr, block_table_ptr, first_page, end_page, KV_HEADS, BLOCK_D, WINDOW, True,
            HALF_DTYPE,
        )  # fmt: skip

        total = tl.maximum(total, 1e-30, tl.PropagateNan.ALL)  # A split outside the window has no pages.
        if log_sum_ptr is not None:
            head_rows = tile * HEADS + heads
            tl.store(log_sum_ptr + head_rows, maximum + tl.log2(total), in_bounds)
        mask = in_bounds[:, None] & (lanes < HEAD_DIM)[None, :]
        tl.store(output_ptr + head_rows[:, None] * HEAD_DIM + lanes[None, :], accumulator * (1 / total)[:, None], mask)


@triton.jit
def _merge_splits_kernel(
    partial_ptr: tl.tensor, log_sum_ptr: tl.tensor, row_start_ptr: tl.tensor, output_ptr: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[tiles, HEADS, HEAD_DIM] -> [rows, HEADS, HEAD_DIM]. A row with no tiles is left as it is."""
    wait_for_previous_kernel(USE_PDL)
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK_D)[None, None, :]
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[None, :, None]
    first_tile, end_tile = tl.load(row_start_ptr + row), tl.load(row_start_ptr + row + 1)
    if first_tile == end_tile:
        return
    mask = (heads < HEADS) & (lanes < HEAD_DIM)
    accumulator = tl.zeros((1, BLOCK_HEADS, BLOCK_D), tl.float32)
    total, maximum = tl.zeros((1, BLOCK_HEADS, 1), tl.float32), tl.full((1, BLOCK_HEADS, 1), -1e30, tl.float32)
    for start in range(first_tile, end_tile, BLOCK_SPLITS):
        tiles = (start + tl.arange(0, BLOCK_SPLITS))[:, None, None]
        log_sums = tl.load(log_sum_ptr + tiles * HEADS + heads, (tiles < end_tile) & (heads < HEADS), -float("inf"))
        partials = tl.load(partial_ptr + (tiles * HEADS + heads) * HEAD_DIM + lanes, (tiles < end_tile) & mask, 0.0)
        new_maximum = tl.maximum(maximum, tl.max(log_sums, 0, keep_dims=True))
        weights, correction = tl.exp2(log_sums - new_maximum), tl.exp2(maximum - new_maximum)
        accumulator = accumulator * correction + tl.sum(partials * weights, 0, keep_dims=True)
        total, maximum = total * correction + tl.sum(weights, 0, keep_dims=True), new_maximum
    tl.store(output_ptr + (row * HEADS + heads) * HEAD_DIM + lanes, accumulator / total, mask)


def attend_tiles(
    launcher: KernelLauncher,
    queries: Queries,
    cache: LayerCache,
    output: Tensor,
    *,
    block_tables: Tensor,
    tile_list: TileList,
    window: int | None,
    config: AttentionConfig,
) -> None:
    """Writes the tiles' rows of `output`, which is [rows, heads, head_dim]."""
    (_, num_heads, head_dim), (_, num_kv_heads, _, padded_head_dim) = output.shape, cache.keys.shape
    partials, log_sums, row_starts = output, None, tile_list.row_starts
    if row_starts is not None:
        partials = output.new_empty(len(tile_list.tiles), num_heads, head_dim, dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:2])
    half_dtype = tl.bfloat16 if output.dtype == torch.bfloat16 else tl.float16
    sizes = {"HEADS": num_heads, "HEAD_DIM": head_dim, "BLOCK_D": padded_head_dim}
    launcher.launch(
        _attention_kernel, (num_kv_heads, tile_list.program_count), *queries, *cache, block_tables, tile_list.tiles,
        tile_list.tile_count, partials, log_sums, math.log2(math.e) / math.sqrt(head_dim), **sizes,
        KV_HEADS=num_kv_heads, BLOCK_M=config.block_m, WINDOW=window, HALF_DTYPE=half_dtype, num_warps=config.num_warps,
        num_stages=config.num_stages,
    )  # fmt: skip
    if row_starts is not None:
        row_count = len(row_starts) - 1
        block_heads, block_splits = (1, 32) if row_count <= 16 else (8, 4)
        launcher.launch(
            _merge_splits_kernel, (row_count, triton.cdiv(num_heads, block_heads)), partials, log_sums, row_starts,
            output, **sizes, BLOCK_HEADS=block_heads, BLOCK_SPLITS=block_splits,
        )  # fmt: skip
