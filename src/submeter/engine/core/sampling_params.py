"""The parameters that control how one sequence's tokens are sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MIN_TEMPERATURE = 1e-5
"""A lower `temperature` selects the most likely token."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Applied in this order: token mask, penalties, `logit_bias`, `temperature`, `top_k`, `top_p`, `min_p`."""

    max_tokens: int = 1
    stop_token_ids: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_k: int = 0
    """0 disables it."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Unlike the other two penalties, it also covers the prompt's tokens."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: tuple[int, int] | None = None
    """The request's seed as an unsigned integer, and the choice's index. Together they select the random stream."""
    top_logprobs: int | None = None
    """The number of alternatives to report beside each token's log-probability. None reports nothing."""

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
