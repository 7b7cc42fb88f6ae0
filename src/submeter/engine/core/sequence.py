"""The engine's state for one choice of a request."""

from array import array
from collections.abc import Callable, Iterable
from typing import Protocol

from submeter.core.requests import BACKGROUND
from submeter.engine.core.sampling_params import SamplingParams


class PreparedAdapter(Protocol):
    """A LoRA or T-Few adapter in one runner's own layout."""

    @property
    def page_count(self) -> int:
        """Its share of `RunnerLimits.adapter_pages` while it is in a batch."""


class Sequence:
    def __init__(
        self,
        prompt_token_ids: Iterable[int],
        sampling_params: SamplingParams = SamplingParams(),  # noqa: B008 (It is immutable.)
        *,
        cache_salt: bytes | None = None,
        priority: int = 0,
        adapter: PreparedAdapter | None = None,
        wait_for_token_mask: Callable[[], bytes | None] | None = None,
    ) -> None:
        self.token_ids = array("i", prompt_token_ids)
        self.prompt_length = len(self.token_ids)
        self.sampling_params = sampling_params
        self.cache_salt = cache_salt
        """Only sequences with the same salt share a prefix. None shares nothing."""
        self.priority = priority
        """Lower goes first."""
        self.adapter = adapter
        self.wait_for_token_mask = wait_for_token_mask
        """Set for a sequence under a grammar. A runner calls it once for each token that it samples.

        It blocks until the previous token has been parsed, and returns one bit for each token id (little-endian, in
        whole 32-bit words, 1 for allowed), or None to allow all.
        """
        self.in_flight_count = 0
        """1 while the sequence's next input token has been sampled but is not yet in `token_ids`."""
        self.computed_count = 0
        """The number of tokens whose keys and values are in the cache."""
        self.cached_prompt_count: int | None = None
        """The number of prompt tokens that the prefix cache supplied. None until the sequence first runs."""
        self.block_ids: list[int] = []
        self.block_hashes: list[bytes] = []
        self.rank = 0
        """The scheduler's sort key."""
        self.is_finished = False

    @property
    def pending_count(self) -> int:
        return len(self.token_ids) + self.in_flight_count - self.computed_count

    @property
    def output_count(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def is_background(self) -> bool:
        return self.priority >= BACKGROUND
