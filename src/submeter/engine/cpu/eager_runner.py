"""A synchronous model runner that samples on the host. It serves the Numba kernels and plain torch."""

from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from submeter.engine.adapters.peft_loader import AdapterWeights
from submeter.engine.arrays import FloatArray
from submeter.engine.core.model_runner import RunnerLimits, SamplerOutput, ScheduledBatch, StepPreempted
from submeter.engine.core.sequence import PreparedAdapter, Sequence
from submeter.engine.cpu.core_allocator import CoreAllocator
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.cpu.sampler import Sampler
from submeter.engine.models.config import ModelConfig
from submeter.engine.models.ops import Activations, StepOps


class EagerBackend(Protocol):
    """Holds a model's weights and its key/value cache."""

    config: ModelConfig
    precision: str

    def set_thread_count(self, thread_count: int) -> None: ...

    def prepare_adapter(self, adapter: AdapterWeights) -> PreparedAdapter:
        """Any thread may call it."""

    def create_ops(self, batch: ForwardBatch) -> StepOps: ...

    def to_numpy(self, logits: Activations) -> FloatArray: ...


class EagerRunner:
    overlaps_steps = False

    def __init__(
        self, backend: EagerBackend, limits: RunnerLimits, core_allocator: CoreAllocator, fallback_reason: str = ""
    ) -> None:
        self.backend, self.limits = backend, limits
        self.precision, self.fallback_reason = backend.precision, fallback_reason
        self._core_allocator = core_allocator
        self._logits: FloatArray = np.empty((0, 0), np.float32)
        self._samplers: WeakKeyDictionary[Sequence, Sampler] = WeakKeyDictionary()

    def prepare_adapter(self, adapter: AdapterWeights) -> PreparedAdapter:
        return self.backend.prepare_adapter(adapter)

    def prepare_one_token_prompts(self, sequences: list[Sequence]) -> None:
        """They run like any other prompts."""

    def compute_logits(self, batch: ForwardBatch, should_preempt: Callable[[], bool] = bool) -> FloatArray:
        """Extends the cache by the batch's tokens, and returns [output rows, vocab_size]."""
        with self._core_allocator.reserve_cores() as thread_count:
            self.backend.set_thread_count(thread_count)
            ops = _PreemptibleOps(self.backend.create_ops(batch), should_preempt)
            return self.backend.to_numpy(self.backend.config.compute_logits(ops))

    def execute_model(self, batch: ScheduledBatch, should_preempt: Callable[[], bool]) -> None:
        self._logits = self.compute_logits(ForwardBatch.from_sequences(batch.token_counts), should_preempt)

    def sample_tokens(self, batch: ScheduledBatch) -> Callable[[], SamplerOutput]:
        output = SamplerOutput([], {})
        for index, (sequence, logits) in enumerate(zip(batch.sampled_sequences, self._logits, strict=True)):
            if (sampler := self._samplers.get(sequence)) is None:
                sampler = self._samplers[sequence] = Sampler(sequence)
            token_mask = sequence.wait_for_token_mask() if sequence.wait_for_token_mask else None
            token_id, logprobs = sampler.sample_token(logits, token_mask)
            output.token_ids.append(token_id)
            if logprobs is not None:
                output.logprobs[index] = logprobs
        return lambda: output


class _PreemptibleOps:
    """Delegates to `ops`, and polls `should_preempt` once in each layer."""

    def __init__(self, ops: StepOps, should_preempt: Callable[[], bool]) -> None:
        self._ops, self._should_preempt = ops, should_preempt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attend(self, qkv: Activations, layer: int) -> Activations:
        if self._should_preempt():
            raise StepPreempted
        return self._ops.attend(qkv, layer)
