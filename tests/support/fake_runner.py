"""A model runner without a model, which checks the step loop's side of the interface."""

import zlib
from dataclasses import dataclass

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.core.model_runner import RunnerLimits, SamplerOutput, StepPreempted


@dataclass(eq=False)
class FakeAdapter:
    page_count: int


def make_limits(**fields):
    defaults = {"block_count": 100, "context_tokens": 4096, "step_tokens": 100, "step_sequences": 100}
    return RunnerLimits(**defaults | {"adapter_pages": 100, "concurrency": 1} | fields)


def predict_token(token_ids):
    """Depends on every token of the context, so any error in the cache changes it."""
    return zlib.crc32(bytes(token_ids)) % 200


class FakeRunner:
    """Its cache holds each token with its salt and position, and it samples `predict` of the cached context."""

    precision, fallback_reason = "float32", ""

    def __init__(self, *, overlaps_steps=True, predict=predict_token, **limits):
        self.limits, self.overlaps_steps, self.predict = make_limits(**limits), overlaps_steps, predict
        self.calls, self.batches, self.token_masks = [], [], []
        self.before_execute = lambda: None
        self._cache, self._contexts, self._sampled_ids = {}, {}, {}

    def execute_model(self, batch, should_preempt):
        self.before_execute()
        if should_preempt():
            raise StepPreempted
        self.calls.append("execute")
        self.batches.append(batch)
        counts, limits = batch.token_counts, self.limits
        assert 0 < len(counts) <= limits.step_sequences and sum(counts.values()) <= limits.step_tokens
        assert sum(adapter.page_count for adapter in {s.adapter for s in counts} - {None}) <= limits.adapter_pages
        assert batch.sampled_sequences == [s for s, count in counts.items() if count == s.pending_count]
        self._contexts = {sequence: self._extend_cache(sequence, count) for sequence, count in counts.items()}

    def sample_tokens(self, batch):
        self.calls.append("sample")
        for sequence in batch.sampled_sequences:
            assert not sequence.in_flight_count
            if sequence.wait_for_token_mask and not sequence.is_finished:
                self.token_masks.append(sequence.wait_for_token_mask())
        self._sampled_ids = {sequence: self.predict(self._contexts[sequence]) for sequence in batch.sampled_sequences}
        output = SamplerOutput(list(self._sampled_ids.values()), {})
        return lambda: self.calls.append("read") or output

    def _extend_cache(self, sequence, token_count):
        assert token_count > 0 and not sequence.is_finished
        assert sequence.output_count + sequence.in_flight_count < sequence.sampling_params.max_tokens
        token_ids = list(sequence.token_ids)
        if sequence.in_flight_count:
            assert token_count == sequence.pending_count == 1
            token_ids.append(self._sampled_ids[sequence])
        token_ids = token_ids[: sequence.computed_count + token_count]
        slots = [(sequence.block_ids[index // BLOCK_SIZE], index % BLOCK_SIZE) for index in range(len(token_ids))]
        entries = [(sequence.cache_salt, position, token_id) for position, token_id in enumerate(token_ids)]
        self._cache |= zip(slots[-token_count:], entries[-token_count:], strict=True)
        assert [self._cache[slot] for slot in slots] == entries
        return token_ids
