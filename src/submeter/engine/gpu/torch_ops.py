"""A decoder's operations in plain torch: the reference for the kernels, and the fallback on any device."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from submeter.engine.adapters.peft_loader import AdapterWeights
from submeter.engine.arrays import FloatArray, IndexArray
from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.models.config import ModelConfig
from submeter.engine.sdpa import select_sdpa_backends

_MAX_GATHERED_TOKENS = 2**17
"""An attention group's keys and values are copied out of the cache, so this bounds the memory of a call."""


class _TorchAdapterModule(NamedTuple):
    """An `AdapterModule` on the device. An absent tensor is empty."""

    output_offset: int
    scales_input: bool
    lora_a: Tensor
    lora_b: Tensor
    gains: Tensor


class TorchAdapter:
    page_count = 1

    def __init__(self, adapter: AdapterWeights, dtype: torch.dtype, device: torch.device) -> None:
        def upload(array: FloatArray | None) -> Tensor:
            return torch.empty(0) if array is None else torch.tensor(array).to(device, dtype)

        self.modules = {
            name: [
                _TorchAdapterModule(m.output_offset, m.scales_input, *map(upload, (m.lora_a, m.lora_b, m.gains)))
                for m in modules
            ]
            for name, modules in adapter.modules.items()
        }


class TorchBackend:
    def __init__(
        self, config: ModelConfig, weights: Mapping[str, Tensor], block_count: int, dtype: torch.dtype, device: str
    ) -> None:
        """`weights` has `Checkpoint`'s keys. It is indexed on each use, so it may be lazy or on another device."""
        self.config, self.weights, self.dtype, self.device = config, weights, dtype, torch.device(device)
        self.precision = str(dtype).removeprefix("torch.")
        self.rope_frequencies = torch.from_numpy(config.compute_rope_frequencies()).to(self.device)
        shape = (config.num_layers, 2, block_count * BLOCK_SIZE, config.num_kv_heads, config.head_dim)
        self.kv_cache = torch.empty(shape, dtype=dtype, device=self.device)

    def set_thread_count(self, thread_count: int) -> None:
        if thread_count != torch.get_num_threads():
            torch.set_num_threads(thread_count)

    def prepare_adapter(self, adapter: AdapterWeights) -> TorchAdapter:
        return TorchAdapter(adapter, self.dtype, self.device)

    def create_ops(self, batch: ForwardBatch) -> "TorchOps":
        return TorchOps(self, batch)

    def to_numpy(self, logits: Tensor) -> FloatArray:
        return logits.float().cpu().numpy()

    def get_weight(self, name: str) -> Tensor:
        return self.weights[name].to(self.device, self.dtype)


class _AttentionGroup(NamedTuple):
    """Sequences that attend in one call. Each is padded by repeating its last row and its last cache slot."""

    rows: Tensor
    """[sequences, queries]."""
    cache_slots: Tensor
    """[sequences, keys]."""
    masks: dict[int, Tensor]
    """By sliding window: [sequences, 1, queries x query heads per key/value head, keys]."""


class TorchOps:
    """Implements `StepOps`."""

    def __init__(self, backend: TorchBackend, batch: ForwardBatch) -> None:
        self.backend, self.batch, self.config = backend, batch, backend.config
        self._cache_slots = self._upload(batch.compute_cache_slots())
        angles = self._upload(batch.positions)[:, None, None] * backend.rope_frequencies
        self._cos, self._sin = angles.cos().to(backend.dtype), angles.sin().to(backend.dtype)
        self._attention_groups = [self._plan_attention(indexes) for indexes in _group_sequences(batch)]
        self._adapter_rows = self._find_adapter_rows(batch.row_starts)

    def embed_tokens(self) -> Tensor:
        embedding = self.backend.weights["embedding"]
        token_ids = torch.from_numpy(self.batch.token_ids).to(embedding.device)
        return embedding[token_ids].to(self.backend.device, self.backend.dtype)

    def project(self, x: Tensor, name: str, *, norm: str | None = None, gated: bool = False) -> Tensor:
        out = self._apply_adapted_linear(x if norm is None else self.apply_norm(x, norm), name)
        if not gated:
            return out
        gate, up = out.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def project_and_add(self, x: Tensor, name: str, residual: Tensor) -> Tensor:
        return residual.add_(self.project(x, name))

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        config, cache = self.config, self.backend.kv_cache[layer]
        queries, keys, values = self.split_and_rotate(qkv, layer)
        cache[:, self._cache_slots] = torch.stack([keys, values])
        out = torch.empty_like(queries)
        for rows, cache_slots, masks in self._attention_groups:
            # The heads that share a key/value head become more queries of it, so that it is not repeated for each.
            q = torch.unflatten(queries[rows], 2, (config.num_kv_heads, -1)).transpose(1, 2).flatten(2, 3)
            k, v = cache[:, cache_slots].transpose(2, 3)
            with select_sdpa_backends():
                attended = functional.scaled_dot_product_attention(q, k, v, masks[config.sliding_windows[layer]])
            out[rows] = torch.unflatten(attended, 2, (rows.shape[1], -1)).transpose(1, 2).flatten(2, 3)
        return out.flatten(1)

    def select_output_rows(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if len(self.batch.output_rows) == len(attended):
            return attended, residual
        self._adapter_rows = self._find_adapter_rows(self.batch.output_row_starts)
        rows = self._upload(self.batch.output_rows)
        return attended[rows], residual[rows]

    def apply_norm(self, x: Tensor, name: str) -> Tensor:
        return self._rms_norm(x, self.backend.get_weight(name))

    def apply_linear(self, x: Tensor, name: str) -> Tensor:
        """The base model's product and bias, without adapters."""
        bias = self.backend.get_weight(f"{name}.bias") if f"{name}.bias" in self.backend.weights else None
        return functional.linear(x, self.backend.get_weight(name), bias)

    def split_and_rotate(self, qkv: Tensor, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values as [rows, heads, head_dim], after the norms and the rotary embedding."""
        config = self.config
        heads = qkv.view(len(qkv), -1, config.head_dim)
        queries, keys, values = heads.tensor_split([config.num_heads, config.num_heads + config.num_kv_heads], dim=1)
        if config.has_qk_norm:
            queries, keys = map(self._rms_norm, (queries, keys), self.backend.get_weight(f"{layer}.qk_norm").chunk(2))
        return self._apply_rope(queries), self._apply_rope(keys), values

    def _apply_adapted_linear(self, x: Tensor, name: str) -> Tensor:
        modules = [(rows, module) for rows, adapter in self._adapter_rows for module in adapter.modules.get(name, ())]
        for rows, module in modules:
            if module.scales_input:
                x[rows] *= module.gains
        out = self.apply_linear(x, name)
        for rows, (offset, scales_input, lora_a, lora_b, gains) in modules:
            if len(lora_a):
                out[rows, offset : offset + lora_b.shape[1]] += x[rows] @ lora_a.T @ lora_b
            elif not scales_input:
                out[rows, offset : offset + len(gains)] *= gains
        return out

    def _find_adapter_rows(self, row_starts: IndexArray) -> list[tuple[slice, TorchAdapter]]:
        spans = zip(pairwise(row_starts.tolist()), self.batch.adapters, strict=True)
        return [(slice(*bounds), adapter) for bounds, adapter in spans if adapter]

    def _plan_attention(self, sequence_indexes: IndexArray) -> _AttentionGroup:
        batch, config = self.batch, self.config
        first_rows = batch.row_starts[sequence_indexes, None]
        last_rows = batch.row_starts[sequence_indexes + 1, None] - 1
        rows = np.minimum(first_rows + np.arange((last_rows - first_rows).max() + 1), last_rows)
        positions = np.arange(batch.positions[last_rows].max() + 1)
        block_indexes, offsets = np.divmod(np.minimum(positions, batch.positions[last_rows]), BLOCK_SIZE)
        cache_slots = batch.block_tables[sequence_indexes[:, None], block_indexes] * BLOCK_SIZE + offsets
        group_size = config.num_heads // config.num_kv_heads
        query_positions = self._upload(batch.positions[rows].repeat(group_size, axis=1))[:, None, :, None]
        key_positions = self._upload(positions)
        masks = {
            window: (key_positions <= query_positions) & (key_positions > query_positions - window)
            for window in set(config.sliding_windows)
        }
        return _AttentionGroup(self._upload(rows), self._upload(cache_slots), masks)

    def _apply_rope(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * self._cos - second * self._sin, second * self._cos + first * self._sin], dim=-1)

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self.config.rms_norm_eps)

    def _upload(self, indexes: IndexArray) -> Tensor:
        return torch.from_numpy(indexes).to(self.backend.device)


def _group_sequences(batch: ForwardBatch) -> list[IndexArray]:
    """Groups by query count and context length, in powers of two, which bounds both the padding and the groups."""
    last_positions = batch.positions[batch.row_starts[1:] - 1]
    query_bits, context_bits = np.ceil(np.log2([np.diff(batch.row_starts), np.maximum(last_positions, 256)]))
    buckets, groups = 64 * query_bits + context_bits, []
    for bucket in np.unique(buckets):
        indexes, max_size = np.flatnonzero(buckets == bucket), max(_MAX_GATHERED_TOKENS >> int(bucket % 64), 1)
        groups += [indexes[start : start + max_size] for start in range(0, len(indexes), max_size)]
    return groups
