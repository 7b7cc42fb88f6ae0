"""Selects the tokens of each step."""

from bisect import bisect_left, insort
from operator import attrgetter

from submeter.engine.core.block_pool import BLOCK_SIZE, BlockPool, count_blocks, hash_block
from submeter.engine.core.model_runner import RunnerLimits, ScheduledBatch
from submeter.engine.core.sequence import PreparedAdapter, Sequence

PRIORITY_AGING_STEPS = 1000
"""One level of priority equals this many steps of waiting, so that only background work can starve."""
BACKGROUND_FILL_TOKENS = 6
"""A step this small is memory-bound, so background work may fill it at little cost to its foreground sequences."""


class Scheduler:
    """Grants tokens, blocks and adapter pages in the order of `sequences`, so the first one can always run.

    A scheduled sequence that has a token in flight computes that token and no other.
    """

    def __init__(self, limits: RunnerLimits) -> None:
        self.sequences: list[Sequence] = []
        """The unfinished sequences by rank, with the background ones last."""
        self.block_pool = BlockPool(limits.block_count)
        self._limits = limits
        self._step_count = 0

    def add_sequence(self, sequence: Sequence) -> None:
        sequence.rank = self._step_count + sequence.priority * PRIORITY_AGING_STEPS
        insort(self.sequences, sequence, key=attrgetter("is_background", "rank"))

    def finish_sequence(self, sequence: Sequence) -> None:
        if not sequence.is_finished:  # A cancellation can race with the last token.
            sequence.is_finished = True
            self.sequences.remove(sequence)
            self._release_blocks(sequence)

    def schedule_step(self) -> ScheduledBatch:
        self._step_count += 1
        batch, budget = ScheduledBatch({}, []), self._limits.step_tokens
        adapters: set[PreparedAdapter] = set()
        foreground_count = bisect_left(self.sequences, True, key=attrgetter("is_background"))
        self._fill_batch(batch, adapters, 0, foreground_count, budget)
        if len(batch.token_counts) == foreground_count < len(self.sequences):
            if foreground_count:
                budget = min(BACKGROUND_FILL_TOKENS, budget) - sum(batch.token_counts.values())
            self._fill_batch(batch, adapters, foreground_count, len(self.sequences), budget)
        return batch

    def record_step(self, batch: ScheduledBatch) -> None:
        """Marks the batch's tokens as computed, and publishes the blocks that they filled for prefix reuse."""
        for sequence, token_count in batch.token_counts.items():
            if sequence.is_finished:
                continue
            start = sequence.computed_count
            sequence.computed_count = end = start + token_count
            if sequence.cached_prompt_count is None:
                sequence.cached_prompt_count = start
            if end % BLOCK_SIZE < token_count and sequence.cache_salt is not None:
                for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
                    self.block_pool.publish_block(sequence.block_ids[index], _get_block_hash(sequence, index))

    def _fill_batch(
        self, batch: ScheduledBatch, adapters: set[PreparedAdapter], start: int, end: int, budget: int
    ) -> None:
        """Adds up to `budget` tokens of `sequences[start:end]`. A prefill gets only what the decodes leave."""
        candidates, token_counts = self.sequences[start:end], batch.token_counts
        reserved_count = sum([sequence.pending_count == 1 for sequence in candidates if sequence.block_ids])
        free_pages = self._limits.adapter_pages - sum(adapter.page_count for adapter in adapters)
        max_sequences = self._limits.step_sequences
        for index, sequence in enumerate(candidates, start):
            if budget <= 0 or len(token_counts) == max_sequences:
                return
            length = len(sequence.token_ids) + sequence.in_flight_count
            is_decoding = length - sequence.computed_count == 1 and bool(sequence.block_ids)
            reserved_count -= is_decoding
            if not is_decoding and (sequence.in_flight_count or budget <= reserved_count):
                continue  # A preempted sequence resumes once its in-flight token is in `token_ids`.
            if length - sequence.prompt_length >= sequence.sampling_params.max_tokens:
                continue  # Its in-flight token is its last.
            adapter = sequence.adapter
            new_adapter = None if adapter is None or adapter in adapters else adapter
            if new_adapter is not None and new_adapter.page_count > free_pages:
                continue
            if length > len(sequence.block_ids) * BLOCK_SIZE and not self._allocate_blocks(sequence, index, length):
                return
            if new_adapter is not None:
                adapters.add(new_adapter)
                free_pages -= new_adapter.page_count
            pending_count = length - sequence.computed_count
            token_counts[sequence] = token_count = 1 if is_decoding else min(pending_count, budget - reserved_count)
            budget -= token_count
            if token_count == pending_count:
                batch.sampled_sequences.append(sequence)

    def _allocate_blocks(self, sequence: Sequence, index: int, length: int) -> bool:
        """Gives `sequences[index]` blocks for `length` tokens. Later sequences are preempted for them if necessary."""
        if not sequence.block_ids and sequence.cache_salt is not None:
            self._reuse_prefix(sequence)
        missing_count, victim_index = count_blocks(length) - len(sequence.block_ids), len(self.sequences) - 1
        while missing_count > self.block_pool.free_count:
            if victim_index == index:
                return False
            self._release_blocks(self.sequences[victim_index])
            victim_index -= 1
        sequence.block_ids += [self.block_pool.allocate_block() for _ in range(missing_count)]
        return True

    def _reuse_prefix(self, sequence: Sequence) -> None:
        for index in range((len(sequence.token_ids) - 1) // BLOCK_SIZE):  # The last token must run, for its logits.
            if (block_id := self.block_pool.acquire_cached_block(_get_block_hash(sequence, index))) is None:
                break
            sequence.block_ids.append(block_id)
        sequence.computed_count = len(sequence.block_ids) * BLOCK_SIZE

    def _release_blocks(self, sequence: Sequence) -> None:
        if sequence.block_ids:
            self.block_pool.release_blocks(sequence.block_ids)
            sequence.block_ids, sequence.computed_count = [], 0


def _get_block_hash(sequence: Sequence, index: int) -> bytes:
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        start, parent_hash = len(hashes) * BLOCK_SIZE, hashes[-1] if hashes else sequence.cache_salt or b""
        hashes.append(hash_block(parent_hash, sequence.token_ids[start : start + BLOCK_SIZE].tobytes()))
    return hashes[index]
