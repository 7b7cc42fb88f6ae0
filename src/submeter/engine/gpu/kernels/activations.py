"""Prepares a projection's input in one pass: residual addition, RMSNorm, T-Few gains, smoothing and quantization."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel
from submeter.engine.gpu.kernels.lora import ROW_FIELD_COUNT, AdapterBatch
from submeter.engine.gpu.kernels.quantization import (
    ROTATION_SIZE,
    compute_row_scales,
    pad_to_rotation,
    rotate_groups,
    round_to_int8,
)


@dataclass
class ResidualStream:
    values: Tensor
    """[rows, hidden_size], float32"""
    update: Tensor | None = None
    """[splits, rows, hidden_size]: a projection's partial sums, which the next norm adds to `values`."""


@triton.jit
def _prepare_kernel(
    input_ptr: tl.tensor, update_ptr: tl.tensor, channel_scale_ptr: tl.tensor, hadamard_ptr: tl.tensor,
    gain_ptr: tl.tensor, page_id_ptr: tl.tensor, row_pages_ptr: tl.tensor, page_stride: tl.tensor,
    output_ptr: tl.tensor, output_scale_ptr: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr, BLOCK_GROUPS: tl.constexpr, SPLIT_COUNT: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One row: [SIZE] -> [OUTPUT_SIZE], and a scale if the output is int8. An argument of None skips its stage."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_GROUPS)[:, None] * ROTATION_SIZE + tl.arange(0, ROTATION_SIZE)[None, :]
    mask = columns < SIZE
    if channel_scale_ptr is not None:
        channel_scales = tl.load(channel_scale_ptr + columns, mask, 0.0)
    wait_for_previous_kernel(USE_PDL)
    x = tl.load(input_ptr + row * SIZE + columns, mask, 0.0).to(tl.float32)
    if update_ptr is not None:
        for split in tl.static_range(SPLIT_COUNT):
            x += tl.load(update_ptr + (split * tl.num_programs(0) + row) * SIZE + columns, mask, 0.0).to(tl.float32)
        tl.store(input_ptr + row * SIZE + columns, x, mask)
    if epsilon is not None:
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + epsilon)
    if channel_scale_ptr is not None:
        x *= channel_scales
    if gain_ptr is not None:
        page = tl.load(row_pages_ptr + row * ROW_FIELD_COUNT + 2) - 1
        if page >= 0:
            x *= tl.load(gain_ptr + tl.load(page_id_ptr + page).to(tl.int64) * page_stride + columns, mask, 0.0)
    if output_scale_ptr is not None:
        x = rotate_groups(x, hadamard_ptr)
        scale = tl.max(compute_row_scales(x))
        tl.store(output_scale_ptr + row, scale)
        x = round_to_int8(x * (1 / scale))
    tl.store(output_ptr + row * OUTPUT_SIZE + columns, x, columns < OUTPUT_SIZE)


def prepare_rows(
    launcher: KernelLauncher,
    x: Tensor | ResidualStream,
    *,
    dtype: torch.dtype,
    channel_scales: Tensor | None,
    hadamard: Tensor,
    epsilon: float,
    adapters: AdapterBatch | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the rows in `dtype`, and their scales if that is int8.

    A `ResidualStream` takes in its pending update and is normalized. Any other `x` gets its T-Few input gains.
    """
    values, update, norm_epsilon = x, None, None
    if isinstance(x, ResidualStream):
        values, update, norm_epsilon, adapters = x.values, x.update, epsilon, None
        x.update = None
    assert isinstance(values, Tensor)
    if dtype == values.dtype and adapters is None:
        return values, None
    row_count, size = values.shape
    output = values.new_empty(row_count, pad_to_rotation(size) if dtype == torch.int8 else size, dtype=dtype)
    scales = values.new_empty(row_count, dtype=torch.float32) if dtype == torch.int8 else None
    gain_arguments: tuple[object, ...] = (None,) * 4
    if adapters:
        gains = adapters.pages.input_gains
        gain_arguments = (gains, adapters.page_ids, adapters.row_pages, gains.stride(0))
    group_count = max(triton.next_power_of_2(triton.cdiv(size, ROTATION_SIZE.value)), 16)
    launcher.launch(
        _prepare_kernel, (row_count,), values, update, channel_scales, hadamard, *gain_arguments, output, scales,
        norm_epsilon, SIZE=size, OUTPUT_SIZE=output.shape[1], BLOCK_GROUPS=group_count,
        SPLIT_COUNT=0 if update is None else len(update), num_warps=min(max(group_count // 16, 4), 16),
    )  # fmt: skip
    return output, scales
