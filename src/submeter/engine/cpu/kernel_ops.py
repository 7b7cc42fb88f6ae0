"""A decoder's operations on the Numba kernels."""

from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

from submeter.engine.adapters.peft_loader import AdapterWeights
from submeter.engine.arrays import IndexArray
from submeter.engine.cpu.adapters import CpuAdapter, bind_adapters
from submeter.engine.cpu.attention import attend, plan_tasks
from submeter.engine.cpu.cache import rotate_and_cache
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.cpu.jit import Array
from submeter.engine.cpu.memory import allocate_cache, allocate_scratch
from submeter.engine.cpu.rowwise import rms_norm, silu_gate
from submeter.engine.cpu.weights import build_linear_layers, load_weights, to_float32
from submeter.engine.models.checkpoint import Checkpoint


class KernelBackend:
    def __init__(self, checkpoint: Checkpoint, block_count: int, cache_dir: Path, *, exact: bool) -> None:
        """`exact` computes in float32. Otherwise the weights, the activations and the cache are quantized."""
        self.config = config = checkpoint.config
        self.exact, self.precision = exact, "float32" if exact else "int8"
        self.weights = load_weights(checkpoint.items(), checkpoint.fingerprint, cache_dir, exact=exact)
        self.linear_layers = build_linear_layers(self.weights)
        names = (f"{layer}.{name}" for layer in range(config.num_layers) for name in config.projection_parts)
        self.projection_indexes = {name: index for index, name in enumerate(names)}
        self.rope_frequencies = config.compute_rope_frequencies()
        shape = (block_count, config.num_kv_heads, config.head_dim)
        self.caches = [allocate_cache(*shape, exact=exact) for _ in range(config.num_layers)]
        self.scratch = allocate_scratch(config.head_dim, block_count)

    def set_thread_count(self, thread_count: int) -> None:
        numba.set_num_threads(min(thread_count, len(self.scratch[0])))

    def prepare_adapter(self, adapter: AdapterWeights) -> CpuAdapter:
        return CpuAdapter(adapter, self.projection_indexes, exact=self.exact)

    def create_ops(self, batch: ForwardBatch) -> "KernelOps":
        return KernelOps(self, batch)

    def to_numpy(self, logits: Array) -> Array:
        return logits

    def apply_linear(self, x: Array, name: str) -> Array:
        return self.linear_layers[name](x)


class KernelOps:
    """Implements `StepOps`. Activations are float32."""

    def __init__(self, backend: KernelBackend, batch: ForwardBatch) -> None:
        self._backend, self._batch, self._config = backend, batch, backend.config
        kv_heads = self._config.num_kv_heads
        self._attention_tasks = plan_tasks(batch, kv_heads, self._config.num_heads // kv_heads)
        angles = batch.positions[:, None].astype(np.float32) * backend.rope_frequencies
        self._cos_sin = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        self._cache_slots = batch.compute_cache_slots()
        self._no_qk_norm = backend.weights["final_norm"][:0]
        self._apply_linear = self._bind_adapters(batch.row_starts)

    def embed_tokens(self) -> Array:
        return to_float32(self._backend.weights["embedding"][self._batch.token_ids])

    def project(self, x: Array, name: str, *, norm: str | None = None, gated: bool = False) -> Array:
        if norm is not None:
            x = rms_norm(x, self._backend.weights[norm], self._config.rms_norm_eps)
        out = self._apply_linear(x, name)
        return silu_gate(out) if gated else out

    def project_and_add(self, x: Array, name: str, residual: Array) -> Array:
        residual += self._apply_linear(x, name)
        return residual

    def attend(self, qkv: Array, layer: int) -> Array:
        backend, batch = self._backend, self._batch
        cache, qk_norm = backend.caches[layer], backend.weights.get(f"{layer}.qk_norm", self._no_qk_norm)
        rotate_and_cache(qkv, self._cos_sin, qk_norm, self._config.rms_norm_eps, self._cache_slots, cache)
        layout = (batch.positions, batch.block_tables, self._config.sliding_windows[layer])
        return attend(qkv, self._attention_tasks, layout, cache, backend.scratch)

    def select_output_rows(self, attended: Array, residual: Array) -> tuple[Array, Array]:
        rows = self._batch.output_rows
        if len(rows) == len(attended):
            return attended, residual
        self._apply_linear = self._bind_adapters(self._batch.output_row_starts)
        return attended[rows], residual[rows]

    def _bind_adapters(self, row_starts: IndexArray) -> Callable[[Array, str], Array]:
        backend, adapters = self._backend, self._batch.adapters
        if not any(adapters):
            return backend.apply_linear
        return bind_adapters(
            backend.apply_linear, backend.projection_indexes, adapters, row_starts, exact=backend.exact
        )
