"""Matrix products in int8 or 16 bits, with scales, bias, adapters and the SiLU gate applied to each output tile."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel
from submeter.engine.gpu.kernels.lora import (
    USES_LORA,
    USES_OUTPUT_GAINS,
    AdapterBatch,
    add_lora,
    scale_outputs,
    shrink_rows,
)

_GROUP_TILES = tl.constexpr(16)
_LOG2_E = tl.constexpr(math.log2(math.e))


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    num_warps: int
    num_stages: int
    split_count: int = 1
    """The number of programs that share a tile's inputs. Each writes a partial sum."""
    uses_descriptors: bool = False
    """Whether tiles are loaded by the tensor memory accelerator, which needs compute capability 9.0."""
    prefers_torch: bool = False
    """Whether torch's product measured faster. The other fields still apply to a step with adapters."""


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    """[outputs, inputs]. With `is_gated`, the gate's rows and the up projection's rows alternate."""
    weight_scales: Tensor | None
    """[outputs], if `weight` is int8."""
    bias: Tensor | None
    part_sizes: tuple[int, ...]
    """The output sizes of the up to three projections that are fused here."""
    is_gated: bool

    @property
    def is_plain(self) -> bool:
        """Whether torch's product alone computes it."""
        return self.weight_scales is None and self.bias is None and not self.is_gated

    def allocate_output(self, row_count: int, tile: TileConfig, dtype: torch.dtype) -> Tensor:
        """Partial sums are float32, whatever `dtype` is."""
        shape = (tile.split_count, row_count, len(self.weight) // (2 if self.is_gated else 1))
        return self.weight.new_empty(shape, dtype=dtype if tile.split_count == 1 else torch.float32)


@triton.jit(do_not_specialize=["row_count", "second_part_start", "third_part_start", "part_count"])
def _matmul_kernel(
    inputs: tl.tensor, weights: tl.tensor, input_scale_ptr: tl.tensor, weight_scale_ptr: tl.tensor, bias_ptr: tl.tensor,
    output_ptr: tl.tensor, row_count: tl.tensor, output_size: tl.tensor, input_size: tl.tensor,
    output_stride: tl.tensor, shrunk_ptr: tl.tensor, lora_b_ptr: tl.tensor, gain_ptr: tl.tensor, page_id_ptr: tl.tensor,
    row_pages_ptr: tl.tensor, usage_ptr: tl.tensor, lora_stride: tl.tensor, gain_stride: tl.tensor,
    second_part_start: tl.tensor, third_part_start: tl.tensor, part_count: tl.tensor, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_PAGES: tl.constexpr, SPLIT_COUNT: tl.constexpr,
    IS_GATED: tl.constexpr, USES_DESCRIPTORS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[rows, inputs] x [outputs, inputs] -> [splits, rows, outputs], or [rows, outputs / 2] with IS_GATED."""
    # Consecutive programs share a few row tiles and weight tiles, which then stay in the L2 cache.
    group_size = _GROUP_TILES * tl.cdiv(output_size, BLOCK_N)
    first_tile_m = tl.program_id(0) // group_size * _GROUP_TILES
    group_height = tl.minimum(tl.cdiv(row_count, BLOCK_M) - first_tile_m, _GROUP_TILES)
    first_row = (first_tile_m + tl.program_id(0) % group_size % group_height) * BLOCK_M
    first_column = tl.program_id(0) % group_size // group_height * BLOCK_N
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_M), row_count - 1)
    columns = (first_column + tl.arange(0, BLOCK_N)) % output_size
    split, depth = tl.program_id(1), tl.arange(0, BLOCK_K)
    split_size = tl.cdiv(input_size, BLOCK_K * SPLIT_COUNT) * BLOCK_K
    if not USES_DESCRIPTORS:
        input_ptrs = inputs + rows[:, None] * input_size + depth[None, :]
        weight_ptrs = weights + columns.to(tl.int64)[None, :] * input_size + depth[:, None]
    wait_for_previous_kernel(USE_PDL)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if input_scale_ptr is None else tl.int32)
    for start in range(split * split_size, tl.minimum((split + 1) * split_size, input_size), BLOCK_K):
        if USES_DESCRIPTORS:
            input_tile, weight_tile = inputs.load([first_row, start]), weights.load([first_column, start]).T
        else:
            in_bounds = depth < input_size - start
            input_tile = tl.load(input_ptrs + start, in_bounds[None, :], 0)
            weight_tile = tl.load(weight_ptrs + start, in_bounds[:, None], 0)
        total = tl.dot(input_tile, weight_tile, total, out_dtype=total.dtype)

    result = total.to(tl.float32)
    if input_scale_ptr is not None:
        result *= tl.load(input_scale_ptr + rows)[:, None]
        result *= tl.load(weight_scale_ptr + columns)[None, :]
    if bias_ptr is not None:
        result += tl.load(bias_ptr + columns)[None, :] / SPLIT_COUNT
    if shrunk_ptr is not None:
        usage = tl.load(usage_ptr)
        if usage & USES_LORA != 0:
            if IS_GATED:
                parts = columns % 2
            else:
                parts = (columns >= second_part_start).to(tl.int32) + (columns >= third_part_start).to(tl.int32)
            result = add_lora(
                result, rows, columns, parts, shrunk_ptr, lora_b_ptr, page_id_ptr, row_pages_ptr, lora_stride,
                part_count, SPLIT_COUNT, BLOCK_PAGES,
            )  # fmt: skip
        if usage & USES_OUTPUT_GAINS != 0:
            result = scale_outputs(result, rows, columns, gain_ptr, page_id_ptr, row_pages_ptr, gain_stride)

    output_rows = first_row + tl.arange(0, BLOCK_M)
    if IS_GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        root = tl.rsqrt(1 + tl.exp2(gate * -_LOG2_E))  # Its square is the sigmoid, in fewer instructions.
        result = gate * up * root * root
        output_columns = tl.multiple_of(first_column // 2, BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    else:
        output_columns = first_column + tl.arange(0, BLOCK_N)
    output_ptr += split.to(tl.int64) * row_count * output_stride
    mask = (output_rows < row_count)[:, None] & (output_columns < output_stride)[None, :]
    tl.store(output_ptr + output_rows.to(tl.int64)[:, None] * output_stride + output_columns[None, :], result, mask)


def multiply(
    launcher: KernelLauncher,
    inputs: Tensor,
    input_scales: Tensor | None,
    linear: Linear,
    tile: TileConfig,
    output: Tensor,
    adapters: AdapterBatch | None = None,
) -> None:
    """Writes `linear` of `inputs` to `output`, which is [tile.split_count, rows, outputs]."""
    if tile.prefers_torch and not adapters:
        torch.mm(inputs, linear.weight.T, out=output[0])
        return
    row_count, (output_size, input_size) = len(inputs), linear.weight.shape
    block_k = tile.block_k_bytes // inputs.element_size()
    operands: tuple[object, object] = (inputs, linear.weight)
    if tile.uses_descriptors:
        operands = (
            TensorDescriptor.from_tensor(inputs, [tile.block_m, block_k]),
            TensorDescriptor.from_tensor(linear.weight, [tile.block_n, block_k]),
        )
    adapter_arguments: tuple[object, ...] = (None,) * 11
    if adapters:
        lora_b, gains, sizes = adapters.pages.lora_b, adapters.pages.output_gains, linear.part_sizes
        adapter_arguments = (
            shrink_rows(launcher, inputs, input_scales, adapters), lora_b, gains, adapters.page_ids, adapters.row_pages,
            adapters.usage, lora_b.stride(0), gains.stride(0), sizes[0], sum(sizes[:2]), len(sizes),
        )  # fmt: skip
    grid = (triton.cdiv(row_count, tile.block_m) * triton.cdiv(output_size, tile.block_n), tile.split_count)
    launcher.launch(
        _matmul_kernel, grid, *operands, input_scales, linear.weight_scales, linear.bias, output, row_count,
        output_size, input_size, output.shape[-1], *adapter_arguments, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
        BLOCK_K=block_k, BLOCK_PAGES=min(tile.block_k_bytes // 32, 4), SPLIT_COUNT=tile.split_count,
        IS_GATED=linear.is_gated, USES_DESCRIPTORS=tile.uses_descriptors, num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )  # fmt: skip
