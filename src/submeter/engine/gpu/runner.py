"""The `ModelRunner` for a GPU. Every step is one upload and one CUDA graph replay, followed by sampling."""

from collections.abc import Callable, Mapping
from itertools import product
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from submeter.engine.adapters.peft_loader import AdapterWeights
from submeter.engine.core.block_pool import count_blocks
from submeter.engine.core.model_runner import RunnerLimits, SamplerOutput, ScheduledBatch
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.core.sequence import PreparedAdapter, Sequence
from submeter.engine.gpu.autotune import KernelConfigs
from submeter.engine.gpu.first_token import FirstTokenLogits
from submeter.engine.gpu.graphs import capture_graph
from submeter.engine.gpu.kernels.launcher import KernelLauncher
from submeter.engine.gpu.sampler import SeenTokens, sample_tokens
from submeter.engine.gpu.step_inputs import PackedStep, StepLayout, StepShape
from submeter.engine.gpu.transfers import pin_array
from submeter.engine.gpu.triton_ops import DeviceModel, TritonOps

_DECODE_ROW_COUNTS: tuple[int, ...] = (1, 4, 16, 32, 48, 64, 96, 128, 192)
_PREFILL_ROW_COUNTS = (16, 32, 64, *range(128, 1024, 128), *range(1024, 8192, 256))


class GpuRunner:
    overlaps_steps = True

    def __init__(
        self, model: DeviceModel, launcher: KernelLauncher, configs: KernelConfigs, limits: RunnerLimits
    ) -> None:
        self.limits, self.fallback_reason = limits, ""
        self.first_token_logits: FirstTokenLogits | None = None
        self.precision = str(model.arithmetic.weights).removeprefix("torch.")
        self._model, self._launcher, self._configs = model, launcher, configs
        self.config = config = model.config
        self._layout = StepLayout(
            max_rows=limits.step_tokens,
            max_sequences=limits.step_sequences,
            max_context_blocks=count_blocks(limits.context_tokens),
            max_adapter_pages=limits.adapter_pages,
            projection_count=len(model.projection_indexes),
            prefill_tile_tokens=configs.prefill_attention.count_tile_tokens(config.num_heads // config.num_kv_heads),
            decode_tile_target=configs.decode_tile_target,
        )
        self._buffer = torch.zeros(self._layout.max_buffer_size, dtype=torch.int32, device=model.device)
        self._inputs = self._layout.split_buffer(self._buffer)
        self._logits = torch.zeros(limits.step_sequences, config.vocab_size, device=model.device)
        self._sampled_ids = self._buffer.new_zeros(limits.step_sequences)
        self._sampled_indexes: dict[Sequence, int] = {}
        self._logit_rows: dict[Sequence, int] = {}
        self._seen_tokens: SeenTokens = WeakKeyDictionary()
        self._graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self._shapes = {
            (has_prefill, has_adapters): self._list_shapes(has_prefill, has_adapters)
            for has_prefill, has_adapters in product((True, False), repeat=2)
        }

    def compile_kernels(self) -> None:
        """Compiles the kernels of every step shape and of the sampler."""
        with self._launcher.compile_in_parallel():
            self._run_each_shape()

    def capture_graphs(self) -> None:
        self._upload_step(self._pack_step({}))
        self._run_each_shape()
        torch.cuda.empty_cache()
        memory_pool = torch.cuda.graph_pool_handle()
        for shape in sorted((shape for shapes in self._shapes.values() for shape in shapes), reverse=True):
            self._graphs[shape] = capture_graph(lambda: self._run_forward(shape), memory_pool)  # noqa: B023

    def prepare_adapter(self, adapter: AdapterWeights) -> PreparedAdapter:
        return self._model.adapter_pool.prepare_adapter(adapter)

    def prepare_one_token_prompts(self, sequences: list[Sequence]) -> None:
        if self.first_token_logits:
            self.first_token_logits.prepare_sequences(sequences)

    def execute_model(self, batch: ScheduledBatch, should_preempt: Callable[[], bool] = bool) -> None:
        """A step is too short to be worth preempting."""
        step = self._pack_step(batch.token_counts)
        self._logit_rows = step.output_indexes
        self._execute_step(step, step.row_count)

    def sample_tokens(self, batch: ScheduledBatch) -> Callable[[], SamplerOutput]:
        self._sampled_indexes = {sequence: index for index, sequence in enumerate(batch.sampled_sequences)}
        rows = [(self._logit_rows[sequence], sequence) for sequence in batch.sampled_sequences]
        if self.first_token_logits:
            self.first_token_logits.replace_logits(self._logits, rows)
        return sample_tokens(self._launcher, self._logits, rows, self._sampled_ids, self._seen_tokens)

    def compute_all_logits(self, token_counts: Mapping[Sequence, int], min_row_count: int = 0) -> list[Tensor]:
        """Runs a step of at most `step_sequences` tokens, and returns each sequence's logits for all of its tokens.

        `min_row_count` selects the kernels of a larger step.
        """
        step = self._pack_step(token_counts)
        self._layout.split_buffer(step.buffer).output_rows[: step.row_count] = range(step.row_count)
        self._execute_step(step, max(step.row_count, min_row_count))
        ends = step.end_rows
        return [self._logits[ends[each] - count : ends[each]].clone() for each, count in token_counts.items()]

    def _list_shapes(self, has_prefill: bool, has_adapters: bool) -> list[StepShape]:
        max_sequences = self.limits.step_sequences
        row_counts, max_rows = _DECODE_ROW_COUNTS, max_sequences
        if has_prefill:
            row_counts, max_rows = _PREFILL_ROW_COUNTS, self.limits.step_tokens
        return [
            StepShape(row_count, min(row_count, max_sequences), has_prefill, has_adapters)
            for row_count in (*(count for count in row_counts if count < max_rows), max_rows)
        ]

    def _pack_step(self, token_counts: Mapping[Sequence, int]) -> PackedStep:
        adapters = self._model.adapter_pool.activate_adapters(sequence.adapter for sequence in token_counts)
        return self._layout.pack_step(token_counts, adapters, self._sampled_indexes)

    def _upload_step(self, step: PackedStep) -> None:
        self._buffer[: len(step.buffer)].copy_(pin_array(step.buffer, self._buffer.device), non_blocking=True)

    def _execute_step(self, step: PackedStep, row_count: int) -> None:
        self._upload_step(step)
        shapes = self._shapes[step.has_prefill, step.has_adapters]
        shape = next((each for each in shapes if each.row_count >= row_count), shapes[-1])
        if self._graphs:
            self._graphs[shape].replay()
        else:
            self._run_forward(shape)

    def _run_forward(self, shape: StepShape) -> None:
        tensors = {"sampled_ids": self._sampled_ids, "logits": self._logits}
        ops = TritonOps(self._model, self._launcher, self._configs, shape, self._inputs, **tensors)
        self.config.compute_logits(ops)

    def _run_each_shape(self) -> None:
        for shapes in self._shapes.values():
            for shape in shapes:
                self._run_forward(shape)
        for top_k in (0, 1):
            sequence = Sequence([0], SamplingParams(top_k=top_k))
            sample_tokens(self._launcher, self._logits, [(0, sequence)], self._sampled_ids, self._seen_tokens)()
