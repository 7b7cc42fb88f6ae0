"""Lays a batch out as a prefix tree in one row, so that nothing is padded and a shared opening is computed once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from submeter.tuning.examples import Example, Transcript

Indices = NDArray[np.int64]
BRANCH_TOKENS = 512
"""How many tokens a pack holds beyond the opening that all of it shares. Attention costs the square of its length."""
MAX_TREE_TOKENS = 4096
"""A tree needs a square mask, so a longer transcript goes alone."""


@dataclass(frozen=True)
class Pack:
    """The tree's tokens in depth-first order: those that follow from a token come right after it."""

    tokens: Indices
    positions: Indices
    ends: Indices
    """For each token, the index just past the last one that follows from it."""
    rows: Indices
    targets: Indices
    """The token at `rows[i]` should predict `targets[i]`. A row comes once for each transcript that is scored there."""

    @property
    def branches(self) -> bool:
        return bool(self.positions[-1] + 1 < len(self.tokens))

    def visible(self, window: int) -> NDArray[np.bool_]:
        """Which keys (columns) each query (row) attends to."""
        order = np.arange(len(self.tokens))
        ancestors = (order <= order[:, None]) & (order[:, None] < self.ends)
        return ancestors & (self.positions > self.positions[:, None] - window)


def packs(examples: list[Example], branch_tokens: int = BRANCH_TOKENS) -> Iterator[Pack]:
    """In sorted order, no earlier transcript shares more with this one than the one just before it does."""
    group: list[tuple[Transcript, int]] = []
    size = trunk = 0
    for transcript in sorted((part for example in examples for part in example), key=lambda t: t.tokens.tobytes()):
        length = len(transcript.tokens) - 1  # The last token predicts nothing.
        shared = _shared(group[-1][0], transcript) if group else 0
        size, trunk = size + length - shared, min(trunk, shared)
        if not group or size > min(trunk + branch_tokens, MAX_TREE_TOKENS):
            if group:
                yield _pack(group)
            group, shared, size, trunk = [], 0, length, length
        group.append((transcript, shared))
    yield _pack(group)


def _shared(first: Transcript, second: Transcript) -> int:
    length = min(len(first.tokens), len(second.tokens)) - 1
    return int(np.argmax(np.append(first.tokens[:length] != second.tokens[:length], True)))


def _pack(group: list[tuple[Transcript, int]]) -> Pack:
    size = sum(len(transcript.tokens) - 1 - shared for transcript, shared in group)
    tokens, positions, ends = np.empty((3, size), np.int64)
    rows, targets = [], []
    path, used = np.empty(0, np.int64), 0
    for transcript, shared in group:
        inputs, scored = transcript.tokens[:-1], transcript.taught[1:]
        path = np.append(path[:shared], used + np.arange(len(inputs) - shared))
        used += len(inputs) - shared
        tokens[path], positions[path], ends[path] = inputs, np.arange(len(inputs)), used
        rows.append(path[scored])
        targets.append(transcript.tokens[1:][scored])
    return Pack(tokens, positions, ends, np.concatenate(rows), np.concatenate(targets, dtype=np.int64))
