"""The input of one forward pass, as numpy arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from submeter.engine.arrays import IndexArray
from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.core.sequence import Sequence


@dataclass(frozen=True)
class ForwardBatch:
    """The new tokens of several sequences, concatenated without padding."""

    token_ids: IndexArray
    """[rows]."""
    positions: IndexArray
    """[rows]."""
    row_starts: IndexArray
    """[sequences + 1]. Sequence `i` owns the rows from `row_starts[i]` up to `row_starts[i + 1]`."""
    block_tables: IndexArray
    """[sequences, blocks]. Each sequence's cache blocks, padded with 0."""
    output_rows: IndexArray
    """The rows whose logits are needed, in ascending order."""
    adapters: list[Any]
    """For each sequence, its prepared adapter or None."""

    @classmethod
    def from_sequences(cls, token_counts: Mapping[Sequence, int], *, all_logits: bool = False) -> Self:
        """Without `all_logits`, the output rows are those that hold the last token of a sequence."""
        token_ids: list[int] = []
        positions: list[int] = []
        row_starts, last_rows = [0], []
        block_tables = np.zeros((len(token_counts), max(len(s.block_ids) for s in token_counts)), np.int64)
        for block_table, (sequence, token_count) in zip(block_tables, token_counts.items(), strict=True):
            start = sequence.computed_count
            token_ids += sequence.token_ids[start : start + token_count]
            positions += range(start, start + token_count)
            row_starts.append(len(token_ids))
            block_table[: len(sequence.block_ids)] = sequence.block_ids
            if token_count == sequence.pending_count:
                last_rows.append(len(token_ids) - 1)
        output_rows = np.arange(len(token_ids)) if all_logits else np.array(last_rows, np.int64)
        adapters = [sequence.adapter for sequence in token_counts]
        return cls(np.array(token_ids), np.array(positions), np.array(row_starts), block_tables, output_rows, adapters)

    @property
    def output_row_starts(self) -> IndexArray:
        """`row_starts`, once only the output rows remain."""
        return self.output_rows.searchsorted(self.row_starts)

    def compute_cache_slots(self) -> IndexArray:
        """Returns each row's index in the cache, in tokens."""
        sequence_indexes = np.repeat(np.arange(len(self.block_tables)), np.diff(self.row_starts))
        block_indexes, offsets = np.divmod(self.positions, BLOCK_SIZE)
        return np.asarray(self.block_tables[sequence_indexes, block_indexes] * BLOCK_SIZE + offsets)
