"""The paged key/value cache, and the kernel that applies rotary embedding and writes to it."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from submeter.engine.core import block_pool
from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel
from submeter.engine.gpu.kernels.quantization import ROTATION_SIZE, compute_row_scales, rotate_groups, round_to_int8
from submeter.engine.models.config import ModelConfig

BLOCK_SIZE = tl.constexpr(block_pool.BLOCK_SIZE)


class LayerCache(NamedTuple):
    keys: Tensor
    """[blocks, kv_heads, BLOCK_SIZE, padded head_dim]"""
    values: Tensor
    """The same. In int8 the last two axes are swapped, since tensor cores cannot transpose 8-bit tiles."""
    scales: Tensor | None
    """[blocks, kv_heads, 2, BLOCK_SIZE]: each token's key scale, then its value scale, if the cache is int8."""

    @classmethod
    def allocate(cls, config: ModelConfig, blocks: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        """`blocks` is the number of blocks, optionally preceded by a number of layers for `split_layers`."""
        shape = (*blocks, config.num_kv_heads, BLOCK_SIZE.value, pad_head_dim(config.head_dim))
        keys, values = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))
        if dtype != torch.int8:
            return cls(keys, values, None)
        scales = torch.zeros(*shape[:-2], 2, BLOCK_SIZE.value, device=device)
        return cls(keys, values.view(*shape[:-2], shape[-1], shape[-2]), scales)

    def split_layers(self) -> list["LayerCache"]:
        scales = [None] * len(self.keys) if self.scales is None else list(self.scales)
        return list(map(LayerCache, self.keys, self.values, scales))


class Queries(NamedTuple):
    values: Tensor
    """[rows, heads, padded head_dim], in the cache's dtype."""
    scales: Tensor | None
    """[rows, heads], if `values` is int8."""


def count_block_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """The memory of one block over all layers."""
    cache = LayerCache.allocate(config, (config.num_layers,), dtype, torch.device("meta"))
    return sum(tensor.nbytes for tensor in cache if tensor is not None)


def pad_head_dim(head_dim: int) -> int:
    return max(int(triton.next_power_of_2(head_dim)), int(ROTATION_SIZE.value))


@triton.jit(do_not_specialize=["row_count"])
def _rope_and_cache_kernel(
    qkv_ptr: tl.tensor, position_ptr: tl.tensor, slot_ptr: tl.tensor, rope_ptr: tl.tensor, norm_ptr: tl.tensor,
    hadamard_ptr: tl.tensor, query_ptr: tl.tensor, query_scale_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor,
    cache_scale_ptr: tl.tensor, row_count: tl.tensor, epsilon: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One head of a tile of rows of qkv [rows, HEADS + 2 x KV_HEADS, HEAD_DIM]. A slot of -1 is not written.

    rope: [positions, 2, HEAD_DIM / 2], cosines then sines. norm: [2, HEAD_DIM], for queries then keys.
    """
    wait_for_previous_kernel(USE_PDL)
    HALF: tl.constexpr = HEAD_DIM // 2
    head, lanes = tl.program_id(0), tl.arange(0, BLOCK_D)[None, :]
    rows = (tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    in_bounds = rows < row_count
    mask = in_bounds & (lanes < HEAD_DIM)
    head_ptrs = qkv_ptr + (rows * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    x = tl.load(head_ptrs + lanes, mask, 0.0).to(tl.float32)
    slots = tl.load(slot_ptr + rows, in_bounds, -1).to(tl.int64)
    is_key, is_value = (head >= HEADS) & (head < HEADS + KV_HEADS), head >= HEADS + KV_HEADS
    if not is_value:
        partner_lanes = (lanes + HALF) % HEAD_DIM
        partners = tl.load(head_ptrs + partner_lanes, mask, 0.0).to(tl.float32)
        if norm_ptr is not None:
            inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + epsilon)
            weight_ptr = norm_ptr + is_key.to(tl.int32) * HEAD_DIM
            x *= inverse_rms * tl.load(weight_ptr + lanes % HEAD_DIM)
            partners *= inverse_rms * tl.load(weight_ptr + partner_lanes)
        rope_ptrs = rope_ptr + tl.load(position_ptr + rows, in_bounds, 0) * HEAD_DIM + lanes % HALF
        x = x * tl.load(rope_ptrs) + tl.where(lanes < HALF, -partners, partners) * tl.load(rope_ptrs + HALF)
        if cache_scale_ptr is not None:  # Queries and keys get the same orthonormal rotation, so scores are unchanged.
            groups = tl.reshape(x, (BLOCK_ROWS * BLOCK_D // ROTATION_SIZE, ROTATION_SIZE)) * ROTATION_SIZE**-0.5
            x = tl.reshape(rotate_groups(groups, hadamard_ptr), (BLOCK_ROWS, BLOCK_D))
    if cache_scale_ptr is not None:
        scales = compute_row_scales(x)
        x = round_to_int8(x * (1 / scales))

    if head < HEADS:
        tl.store(query_ptr + (rows * HEADS + head) * BLOCK_D + lanes, x, in_bounds)
        if cache_scale_ptr is not None:
            tl.store(query_scale_ptr + rows * HEADS + head, scales, in_bounds)
    else:
        pages, tokens = slots // BLOCK_SIZE * KV_HEADS + (head - HEADS) % KV_HEADS, slots % BLOCK_SIZE
        if cache_scale_ptr is not None:
            tl.store(cache_scale_ptr + (2 * pages + is_value.to(tl.int32)) * BLOCK_SIZE + tokens, scales, slots >= 0)
        if is_key:
            tl.store(key_ptr + (pages * BLOCK_SIZE + tokens) * BLOCK_D + lanes, x, slots >= 0)
        elif cache_scale_ptr is not None:
            tl.store(value_ptr + (pages * BLOCK_D + lanes) * BLOCK_SIZE + tokens, x, slots >= 0)
        else:
            tl.store(value_ptr + (pages * BLOCK_SIZE + tokens) * BLOCK_D + lanes, x, slots >= 0)


def apply_rope_and_write_cache(
    launcher: KernelLauncher,
    qkv: Tensor,
    cache: LayerCache,
    *,
    positions: Tensor,
    slots: Tensor,
    rope_table: Tensor,
    qk_norm: Tensor | None,
    epsilon: float,
    hadamard: Tensor,
) -> Queries:
    """`slots` holds each row's index into the cache, in tokens."""
    row_count, head_dim = len(qkv), 2 * rope_table.shape[2]
    _, num_kv_heads, _, padded_head_dim = cache.keys.shape
    num_heads = qkv.shape[1] // head_dim - 2 * num_kv_heads
    queries = Queries(
        cache.keys.new_empty(row_count, num_heads, padded_head_dim),
        None if cache.scales is None else cache.scales.new_empty(row_count, num_heads),
    )
    block_rows = 16 if row_count <= 256 else 32
    launcher.launch(
        _rope_and_cache_kernel, (num_heads + 2 * num_kv_heads, triton.cdiv(row_count, block_rows)), qkv, positions,
        slots, rope_table, qk_norm, hadamard, *queries, *cache, row_count, epsilon, HEADS=num_heads,
        KV_HEADS=num_kv_heads, HEAD_DIM=head_dim, BLOCK_D=padded_head_dim, BLOCK_ROWS=block_rows,
    )  # fmt: skip
    return queries
