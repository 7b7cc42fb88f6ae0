"""Adapters in a paged pool, applied to any mix of rows with a fixed number of launches.

A page holds `PAGE_RANK` ranks of one LoRA, or the vectors of one T-Few adapter, for every projection of the model. Each
step lists the pages that it uses, and each row names its own range of that list.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel

PAGE_RANK = tl.constexpr(16)
MAX_RANK = tl.constexpr(256)
ROW_FIELD_COUNT = tl.constexpr(4)
"""A row's first LoRA page, its end page (0 for none), and its T-Few page plus one (0 for none). One is padding."""
USES_LORA = tl.constexpr(1)
USES_OUTPUT_GAINS = tl.constexpr(2)
_NO_PAGE = tl.constexpr(2**20)


class ProjectionPages(NamedTuple):
    """Views of the pool for one projection. The first two and the last two overlap in memory."""

    lora_a: Tensor
    """[pages, parts x PAGE_RANK, inputs], in the format of the base weight."""
    lora_b: Tensor
    """[pages, outputs, PAGE_RANK]"""
    input_gains: Tensor
    """[pages, inputs], float32"""
    output_gains: Tensor
    """[pages, outputs], float32"""


class AdapterBatch(NamedTuple):
    """One step's adapters for one projection."""

    pages: ProjectionPages
    page_ids: Tensor
    """The step's page list, as indexes into the pool."""
    row_pages: Tensor
    """[rows, ROW_FIELD_COUNT], as indexes into `page_ids`."""
    usage: Tensor
    """One integer: `USES_LORA` and `USES_OUTPUT_GAINS`, if any adapter of the step does so in this projection."""


@triton.jit
def _load_lora_ranges(row_pages_ptr: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns each row's first and end page, then the first and end page over all of `rows`."""
    first_pages = tl.load(row_pages_ptr + rows * ROW_FIELD_COUNT)
    end_pages = tl.load(row_pages_ptr + rows * ROW_FIELD_COUNT + 1)
    return first_pages, end_pages, tl.min(tl.where(end_pages > 0, first_pages, _NO_PAGE)), tl.max(end_pages)


@triton.jit(do_not_specialize=["row_count"])
def _shrink_kernel(
    input_ptr: tl.tensor, input_scale_ptr: tl.tensor, lora_a_ptr: tl.tensor, page_id_ptr: tl.tensor,
    row_pages_ptr: tl.tensor, usage_ptr: tl.tensor, output_ptr: tl.tensor, row_count: tl.tensor, input_size: tl.tensor,
    page_stride: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[rows, inputs] x A -> [rows, parts, MAX_RANK]. A program takes a tile of rows, one part and some pages."""
    wait_for_previous_kernel(USE_PDL)
    part = tl.program_id(1)
    rows = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), row_count - 1)
    first_pages, end_pages, first_page, end_page = _load_lora_ranges(row_pages_ptr, rows)
    end_page = tl.where(tl.load(usage_ptr) & USES_LORA != 0, end_page, 0)
    ranks, depth = tl.arange(0, PAGE_RANK), tl.arange(0, BLOCK_K)
    for page in range(first_page + tl.program_id(2), end_page, tl.num_programs(2)):
        is_owner = ((first_pages <= page) & (page < end_pages))[:, None]
        input_ptrs = input_ptr + rows[:, None] * input_size + depth[None, :]
        weight_ptrs = lora_a_ptr + tl.load(page_id_ptr + page).to(tl.int64) * page_stride
        weight_ptrs += (part * PAGE_RANK + ranks)[None, :] * input_size + depth[:, None]
        total = tl.zeros((BLOCK_M, PAGE_RANK), tl.float32 if input_scale_ptr is None else tl.int32)
        for start in range(0, input_size, BLOCK_K):
            in_bounds = depth < input_size - start
            inputs = tl.load(input_ptrs + start, is_owner & in_bounds[None, :], 0)
            total = tl.dot(inputs, tl.load(weight_ptrs + start, in_bounds[:, None], 0), total, out_dtype=total.dtype)
        result = total.to(tl.float32)
        if input_scale_ptr is not None:  # The scales of A, times 127, are folded into B.
            result *= tl.load(input_scale_ptr + rows)[:, None] / 127
        offsets = (rows * tl.num_programs(1) + part) * MAX_RANK + (page - first_pages) * PAGE_RANK
        tl.store(output_ptr + offsets[:, None] + ranks[None, :], result, is_owner)


def shrink_rows(launcher: KernelLauncher, inputs: Tensor, scales: Tensor | None, adapters: AdapterBatch) -> Tensor:
    """Multiplies each row by its own LoRA's A. The result is undefined past that LoRA's pages."""
    lora_a, row_count = adapters.pages.lora_a, len(inputs)
    part_count, tile_count = lora_a.shape[1] // PAGE_RANK.value, triton.cdiv(row_count, 16)
    output = torch.empty(row_count, part_count, MAX_RANK.value, dtype=adapters.pages.lora_b.dtype, device=inputs.device)
    grid = (tile_count, part_count, min(max(256 // tile_count, 2), 16))
    launcher.launch(
        _shrink_kernel, grid, inputs, scales, lora_a, adapters.page_ids, adapters.row_pages, adapters.usage, output,
        row_count, inputs.shape[1], lora_a.stride(0), BLOCK_M=16, BLOCK_K=512 // inputs.element_size(), num_warps=2,
        num_stages=6,
    )  # fmt: skip
    return output


@triton.jit
def add_lora(
    result: tl.tensor, rows: tl.tensor, columns: tl.tensor, column_parts: tl.tensor, shrunk_ptr: tl.tensor,
    lora_b_ptr: tl.tensor, page_id_ptr: tl.tensor, row_pages_ptr: tl.tensor, page_stride: tl.tensor,
    part_count: tl.tensor, SPLIT_COUNT: tl.constexpr, BLOCK_PAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds shrunk rows x B to the float32 tile `result`, for the pages that its rows use.

    The rows are masked to their own pages, and the columns to their own part of a fused projection. The programs of a
    split product (grid axis 1) share the pages.
    """
    first_pages, end_pages, first_page, end_page = _load_lora_ranges(row_pages_ptr, rows)
    first_part = tl.min(column_parts)
    tile_part_count = tl.max(column_parts) - first_part + 1
    first_page += tl.program_id(1) * BLOCK_PAGES
    chunk_count = tl.cdiv(tl.maximum(end_page - first_page, 0), SPLIT_COUNT * BLOCK_PAGES)
    depth = tl.arange(0, BLOCK_PAGES * PAGE_RANK)
    shrunk_ptrs = shrunk_ptr + (rows * part_count * MAX_RANK - first_pages * PAGE_RANK)[:, None] + depth[None, :]
    for index in tl.range(chunk_count * tile_part_count, num_stages=3):
        part = first_part + index % tile_part_count
        chunk_page = first_page + index // tile_part_count * SPLIT_COUNT * BLOCK_PAGES
        pages = chunk_page + depth // PAGE_RANK
        is_owner = (first_pages[:, None] <= pages[None, :]) & (pages[None, :] < end_pages[:, None])
        shrunk = tl.load(shrunk_ptrs + part * MAX_RANK + chunk_page * PAGE_RANK, is_owner, 0.0)
        page_ids = tl.load(page_id_ptr + tl.minimum(pages, end_page - 1)).to(tl.int64)
        weight_ptrs = lora_b_ptr + (page_ids * page_stride + depth % PAGE_RANK)[:, None] + columns[None, :] * PAGE_RANK
        is_needed = (pages < end_page)[:, None] & (column_parts == part)[None, :]
        result = tl.dot(shrunk, tl.load(weight_ptrs, is_needed, 0.0), result)
    return result


@triton.jit
def scale_outputs(
    result: tl.tensor, rows: tl.tensor, columns: tl.tensor, gain_ptr: tl.tensor, page_id_ptr: tl.tensor,
    row_pages_ptr: tl.tensor, page_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Multiplies each row of the tile `result` by its T-Few vector. A gather would need a second tile of registers."""
    pages = tl.load(row_pages_ptr + rows * ROW_FIELD_COUNT + 2) - 1
    for page in range(tl.min(tl.where(pages >= 0, pages, _NO_PAGE)), tl.max(pages) + 1):
        gains = tl.load(gain_ptr + tl.load(page_id_ptr + page).to(tl.int64) * page_stride + columns)
        result *= tl.where((pages == page)[:, None], gains[None, :], 1.0)
    return result
