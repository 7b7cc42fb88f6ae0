"""The forward pass's operations as Triton kernel launches. None waits for the device, so a step fits a CUDA graph."""

import numpy as np
import torch
from torch import Tensor

from submeter.engine.gpu.adapter_pool import AdapterPool
from submeter.engine.gpu.autotune import KernelConfigs
from submeter.engine.gpu.kernels.activations import ResidualStream, prepare_rows
from submeter.engine.gpu.kernels.attention import TileList, attend_tiles
from submeter.engine.gpu.kernels.embedding import embed_tokens
from submeter.engine.gpu.kernels.kv_cache import LayerCache, apply_rope_and_write_cache
from submeter.engine.gpu.kernels.launcher import KernelLauncher
from submeter.engine.gpu.kernels.lora import AdapterBatch
from submeter.engine.gpu.kernels.matmul import multiply
from submeter.engine.gpu.kernels.quantization import build_hadamard
from submeter.engine.gpu.step_inputs import StepInputs, StepShape
from submeter.engine.gpu.weights import Arithmetic, DeviceWeights
from submeter.engine.models.config import ModelConfig


class DeviceModel:
    """The device memory that outlasts a step."""

    def __init__(
        self,
        config: ModelConfig,
        arithmetic: Arithmetic,
        weights: DeviceWeights,
        adapter_pool: AdapterPool,
        *,
        block_count: int,
        context_tokens: int,
    ) -> None:
        self.config, self.arithmetic, self.weights, self.adapter_pool = config, arithmetic, weights, adapter_pool
        self.device = device = weights.embedding.device
        self.hadamard = build_hadamard(device, arithmetic.activations)
        angles = np.arange(context_tokens, dtype=np.float32)[:, None] * config.compute_rope_frequencies()
        self.rope_table = torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], 1)).to(device)
        self.caches = LayerCache.allocate(
            config, (config.num_layers, block_count), arithmetic.cache, device
        ).split_layers()
        self.projection_indexes = {name: index for index, name in enumerate(adapter_pool.projection_pages)}
        self._channel_scales: dict[str, Tensor | None] = {}

    def get_channel_scales(self, name: str, norm: str | None) -> Tensor | None:
        """The weight of `norm`, divided by the smoothing of the projection `name`, where they exist."""
        if name not in self._channel_scales:
            scales = self.weights.norms[norm] if norm else None
            if (smoothing := self.weights.smoothing.get(name)) is not None:
                scales = (1 if scales is None else scales) / smoothing.to(self.device)
            self._channel_scales[name] = scales
        return self._channel_scales[name]


class TritonOps:
    """`StepOps` for one step. It reads the step from `inputs` on the device, and writes to `logits`."""

    def __init__(
        self,
        model: DeviceModel,
        launcher: KernelLauncher,
        configs: KernelConfigs,
        shape: StepShape,
        inputs: StepInputs,
        *,
        sampled_ids: Tensor,
        logits: Tensor,
    ) -> None:
        self._model, self._launcher, self._configs, self._shape, self._inputs = model, launcher, configs, shape, inputs
        self._sampled_ids, self._logits, self._row_pages = sampled_ids, logits, inputs.row_pages

    def embed_tokens(self) -> ResidualStream:
        token_ids = self._inputs.token_ids[: self._shape.row_count]
        return ResidualStream(embed_tokens(self._launcher, token_ids, self._sampled_ids, self._model.weights.embedding))

    def project(self, x: Tensor | ResidualStream, name: str, *, norm: str | None = None, gated: bool = False) -> Tensor:
        assert gated == self._model.weights.linears[name].is_gated
        return self._compute_partial_sums(x, name, norm)[0]

    def project_and_add(self, x: Tensor, name: str, residual: ResidualStream) -> ResidualStream:
        return ResidualStream(residual.values, self._compute_partial_sums(x, name, None))

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        model, inputs, shape, config = self._model, self._inputs, self._shape, self._model.config
        queries = apply_rope_and_write_cache(
            self._launcher,
            qkv,
            model.caches[layer],
            positions=inputs.positions,
            slots=inputs.slots,
            rope_table=model.rope_table,
            qk_norm=model.weights.norms.get(f"{layer}.qk_norm"),
            epsilon=config.rms_norm_eps,
            hadamard=model.hadamard,
        )
        output = qkv.new_empty(len(qkv), config.num_heads, config.head_dim)
        decode, prefill = self._configs.decode_attention, self._configs.prefill_attention
        decode_tiles = inputs.decode_tiles[: shape.sequence_count + self._configs.decode_tile_target]
        row_starts = inputs.decode_row_starts[: shape.sequence_count + 1]
        phases = [(TileList(decode_tiles, inputs.decode_tile_count, len(decode_tiles), row_starts), decode)]
        if shape.has_prefill:  # A step with many prompts has more tiles than this, and some programs take two.
            program_count = shape.row_count // prefill.count_tile_tokens(config.num_heads // config.num_kv_heads) + 8
            phases.append((TileList(inputs.prefill_tiles, inputs.prefill_tile_count, program_count, None), prefill))
        window = config.sliding_windows[layer]
        for tile_list, attention_config in phases:
            attend_tiles(
                self._launcher,
                queries,
                model.caches[layer],
                output,
                block_tables=inputs.block_tables,
                tile_list=tile_list,
                window=window if window < len(model.rope_table) else None,
                config=attention_config,
            )
        return output.flatten(1)

    def select_output_rows(self, attended: Tensor, residual: ResidualStream) -> tuple[Tensor, ResidualStream]:
        if not self._shape.has_prefill:
            return attended, residual
        rows = self._inputs.output_rows[: self._shape.sequence_count]
        if self._shape.has_adapters:
            self._row_pages = self._row_pages.index_select(0, rows)
        return attended.index_select(0, rows), ResidualStream(residual.values.index_select(0, rows))

    def _compute_partial_sums(self, x: Tensor | ResidualStream, name: str, norm: str | None) -> Tensor:
        """Returns [splits, rows, outputs]. Only a projection that is added to the residual stream is ever split."""
        model, adapters = self._model, None
        if self._shape.has_adapters and name in model.projection_indexes:
            usage = self._inputs.adapter_usage[model.projection_indexes[name]]
            pages = model.adapter_pool.projection_pages[name]
            adapters = AdapterBatch(pages, self._inputs.adapter_page_ids, self._row_pages, usage)
        rows, scales = prepare_rows(
            self._launcher,
            x,
            dtype=model.arithmetic.weights,
            channel_scales=model.get_channel_scales(name, norm),
            hadamard=model.hadamard,
            epsilon=model.config.rms_norm_eps,
            adapters=adapters,
        )
        linear, tile = model.weights.linears[name], self._configs.get_tile(name, len(rows))
        if name == "lm_head":
            output = self._logits[None, : len(rows)]
        else:
            output = linear.allocate_output(len(rows), tile, model.arithmetic.activations)
        multiply(self._launcher, rows, scales, linear, tile, output, adapters)
        return output
