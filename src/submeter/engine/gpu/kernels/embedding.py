"""Looks up token embeddings, including those of tokens that the host has not seen yet."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel

_BLOCK_COLUMNS = tl.constexpr(1024)


@triton.jit
def _embedding_kernel(
    token_id_ptr: tl.tensor, sampled_id_ptr: tl.tensor, table_ptr: tl.tensor, output_ptr: tl.tensor,
    HIDDEN_SIZE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[rows] -> [rows, HIDDEN_SIZE]"""
    wait_for_previous_kernel(USE_PDL)
    row, columns = tl.program_id(0), tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    token_id = tl.load(token_id_ptr + row)
    if token_id < 0:
        token_id = tl.maximum(tl.load(sampled_id_ptr - token_id - 1), 0)  # It may be NON_FINITE_LOGITS.
    values = tl.load(table_ptr + token_id.to(tl.int64) * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE)
    tl.store(output_ptr + row * HIDDEN_SIZE + columns, values, columns < HIDDEN_SIZE)


def embed_tokens(launcher: KernelLauncher, token_ids: Tensor, sampled_ids: Tensor, table: Tensor) -> Tensor:
    """Returns float32 rows. The id `-1 - i` stands for `sampled_ids[i]`, which the previous step wrote."""
    output = table.new_empty(len(token_ids), table.shape[1], dtype=torch.float32)
    grid = (len(token_ids), triton.cdiv(table.shape[1], _BLOCK_COLUMNS.value))
    launcher.launch(_embedding_kernel, grid, token_ids, sampled_ids, table, output, HIDDEN_SIZE=table.shape[1])
    return output
