"""The interface between the step loop and a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from submeter.engine.core.sequence import PreparedAdapter, Sequence

NON_FINITE_LOGITS = -1
"""Stands in place of a token id when the logits held NaN or infinity."""


@dataclass(frozen=True)
class ScheduledBatch:
    token_counts: dict[Sequence, int]
    """For each sequence, the number of tokens to compute, starting at its `computed_count`."""
    sampled_sequences: list[Sequence]
    """The sequences that reach their last token in this step, and so get a new one."""


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities, before masks, penalties, bias and temperature."""

    logprob: float
    top_logprobs: list[tuple[int, float]]
    """Token ids with their log-probabilities, the most likely first."""


class SamplerOutput(NamedTuple):
    token_ids: list[int]
    """One for each of `ScheduledBatch.sampled_sequences`."""
    logprobs: dict[int, TokenLogprobs]
    """By index into `token_ids`, only for the sequences that set `top_logprobs`."""


@dataclass(frozen=True, kw_only=True)
class RunnerLimits:
    block_count: int
    """The key/value cache's size. The scheduler hands out the block ids from 0 to `block_count - 1`."""
    context_tokens: int
    step_tokens: int
    """The most tokens in one batch."""
    step_sequences: int
    """The most sequences in one batch."""
    adapter_pages: int
    """The bound on the summed `page_count` of one batch's distinct adapters."""
    concurrency: int
    """The number of concurrent requests that keeps the device busy."""


class StepPreempted(Exception):
    """`execute_model` abandoned its batch, which can be scheduled again."""


class ModelRunner(Protocol):
    """Owns a model's weights, its key/value cache and its sampler on one device.

    A step is `execute_model`, then `sample_tokens`. They are separate calls so that the forward pass runs while the
    previous token is parsed and the next grammar mask is computed.
    """

    limits: RunnerLimits
    precision: str
    """The arithmetic in use: `int8`, `bfloat16` or `float32`."""
    fallback_reason: str
    """Why a slower arithmetic or implementation than the default is in use. Empty if none is."""
    overlaps_steps: bool
    """Whether both calls return before the device has finished.

    The loop then executes step n + 1 before it reads the output of step n, and the runner supplies the token that a
    sequence's `in_flight_count` stands for. The loop still reads that output before it samples step n + 1.
    """

    def prepare_adapter(self, adapter: Any) -> PreparedAdapter:
        """Converts an `AdapterWeights` to this runner's layout. Any thread may call it."""

    def prepare_one_token_prompts(self, sequences: list[Sequence]) -> None:
        """Called with a request's one-token sequences before submission, on a thread that may block for seconds."""

    def execute_model(self, batch: ScheduledBatch, should_preempt: Callable[[], bool]) -> None:
        """Runs the forward pass. It may poll `should_preempt` between layers, and raise `StepPreempted`."""

    def sample_tokens(self, batch: ScheduledBatch) -> Callable[[], SamplerOutput]:
        """Samples from the logits of the last `execute_model`. The returned function waits for the result.

        The token of a sequence that `is_finished` is arbitrary, and its `wait_for_token_mask` is not called.
        """
