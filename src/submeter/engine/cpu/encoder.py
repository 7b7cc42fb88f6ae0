"""BERT and RoBERTa on the CPU kernels. Texts are concatenated, so no padding is computed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.attention import attend, plan_tasks
from submeter.engine.cpu.cache import rotate_and_cache
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.cpu.jit import Array
from submeter.engine.cpu.memory import allocate_cache, allocate_scratch
from submeter.engine.cpu.rowwise import gelu, layer_norm
from submeter.engine.cpu.weights import build_linear_layers, load_weights, to_float32
from submeter.engine.models.files import compute_fingerprint
from submeter.engine.models.tensor_files import index_tensors, read_concatenated
from submeter.engine.pooling.config import CPU_STEP_TEXTS, CPU_STEP_TOKENS, MAX_TEXT_TOKENS, PoolingConfig
from submeter.engine.pooling.pooler import pool_hidden_states

_BLOCKS_PER_TEXT = MAX_TEXT_TOKENS // BLOCK_SIZE
_LAYER_MODULES = {
    "qkv_proj": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "o_proj": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up_proj": ["intermediate.dense"],
    "down_proj": ["output.dense"],
    "mlp_norm": ["output.LayerNorm"],
}


class KernelEncoder:
    step_tokens, step_texts, fallback_reason = CPU_STEP_TOKENS, CPU_STEP_TEXTS, ""

    def __init__(self, directory: Path, config: PoolingConfig, cache_dir: Path, *, exact: bool) -> None:
        self.precision = "float32" if exact else "int8"
        self._config, hf_config = config, config.hf_config
        self._num_layers, self._num_heads = hf_config["num_hidden_layers"], hf_config["num_attention_heads"]
        self._head_dim = config.hidden_size // self._num_heads
        self._epsilon = float(hf_config.get("layer_norm_eps", 1e-12))
        self._position_offset = 0 if hf_config["model_type"] == "bert" else hf_config.get("pad_token_id", 1) + 1
        tensors = _read_tensors(directory, self._num_layers)
        self._weights = load_weights(tensors, compute_fingerprint(directory), cache_dir, exact=exact)
        self._linear_layers = build_linear_layers(self._weights)
        self._cache = allocate_cache(CPU_STEP_TEXTS * _BLOCKS_PER_TEXT, self._num_heads, self._head_dim, exact=exact)
        self._scratch = allocate_scratch(self._head_dim, _BLOCKS_PER_TEXT)

    def set_thread_count(self, thread_count: int) -> None:
        numba.set_num_threads(min(thread_count, len(self._scratch[0])))

    def embed_texts(self, texts: list[list[int]]) -> Array:
        sequences, free_blocks = list(map(Sequence, texts)), iter(range(len(self._cache[0])))
        for sequence in sequences:
            sequence.block_ids = [next(free_blocks) for _ in sequence.token_ids[::BLOCK_SIZE]]
        batch = ForwardBatch.from_sequences({sequence: sequence.pending_count for sequence in sequences})
        embeddings = [
            pool_hidden_states(np, self._config, rows[None], np.ones((1, len(rows)), np.float32))
            for rows in np.split(self._compute_hidden_states(batch), batch.row_starts[1:-1])
        ]
        return np.concatenate(embeddings)

    def _compute_hidden_states(self, batch: ForwardBatch) -> Array:
        """Reuses the causal attention kernel: each token has its text's last position, and a rotation angle of 0."""
        weights, linear_layers, lengths = self._weights, self._linear_layers, np.diff(batch.row_starts)
        layout = (np.repeat(lengths - 1, lengths), batch.block_tables, MAX_TEXT_TOKENS)
        tasks, cache_slots = plan_tasks(batch, self._num_heads, 1), batch.compute_cache_slots()
        no_qk_norm = weights["embedding_norm"][:0]
        cos_sin = np.zeros((len(cache_slots), 2, self._head_dim // 2), np.float32)
        cos_sin[:, 0] = 1

        position_embeddings = to_float32(weights["position_embedding"][batch.positions + self._position_offset])
        token_embeddings = to_float32(weights["embedding"][batch.token_ids]) + to_float32(weights["type_embedding"][0])
        hidden = self._add_and_norm(token_embeddings, position_embeddings, "embedding_norm")
        for layer in range(self._num_layers):
            qkv = linear_layers[f"{layer}.qkv_proj"](hidden)
            rotate_and_cache(qkv, cos_sin, no_qk_norm, self._epsilon, cache_slots, self._cache)
            attended = attend(qkv, tasks, layout, self._cache, self._scratch)
            hidden = self._add_and_norm(linear_layers[f"{layer}.o_proj"](attended), hidden, f"{layer}.attention_norm")
            intermediate = gelu(linear_layers[f"{layer}.up_proj"](hidden))
            hidden = self._add_and_norm(linear_layers[f"{layer}.down_proj"](intermediate), hidden, f"{layer}.mlp_norm")
        return hidden

    def _add_and_norm(self, x: Array, residual: Array, name: str) -> Array:
        return layer_norm(x, residual, self._weights[name], self._weights[f"{name}.bias"], self._epsilon)


def _read_tensors(directory: Path, num_layers: int) -> Iterator[tuple[str, Any]]:
    stored_tensors = {
        name.removeprefix("bert.")
        .removeprefix("roberta.")
        .replace(".gamma", ".weight")
        .replace(".beta", ".bias"): tensor
        for name, tensor in index_tensors(directory).items()
    }

    def read_tensor(*names: str) -> Any:
        return read_concatenated([stored_tensors[name] for name in names])

    for name, source in (("embedding", "word"), ("position_embedding", "position"), ("type_embedding", "token_type")):
        yield name, read_tensor(f"embeddings.{source}_embeddings.weight")
    for parameter, suffix in (("weight", ""), ("bias", ".bias")):
        yield f"embedding_norm{suffix}", read_tensor(f"embeddings.LayerNorm.{parameter}")
        for layer in range(num_layers):
            for name, modules in _LAYER_MODULES.items():
                source_names = (f"encoder.layer.{layer}.{module}.{parameter}" for module in modules)
                yield f"{layer}.{name}{suffix}", read_tensor(*source_names)
