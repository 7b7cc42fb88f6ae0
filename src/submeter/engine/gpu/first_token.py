"""Exact predictions after one-token prompts, for the models whose kernels get those wrong.

Some models add huge values to the first token's residual stream and cancel them in a later layer. Rounding errors,
even those of bfloat16, outlast the cancellation. Later tokens attend only to that token's keys and values, which are
accurate, so only a one-token prompt is affected.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from submeter.engine.core.sequence import Sequence
from submeter.engine.gpu.adapter_pool import PagedAdapter
from submeter.engine.gpu.reference import Prompt, compute_reference_logits
from submeter.engine.models.checkpoint import Checkpoint


class FirstTokenLogits:
    """Computed in float32 on the CPU before a sequence is scheduled, so other requests do not wait for them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._pending: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()

    def prepare_sequences(self, sequences: list[Sequence]) -> None:
        """Takes one request's sequences, which share an adapter, in one pass over the checkpoint."""
        adapter, token_ids = sequences[0].adapter, list({sequence.token_ids[0] for sequence in sequences})
        prompts = [Prompt([each], adapter.weights if isinstance(adapter, PagedAdapter) else None) for each in token_ids]
        logits = compute_reference_logits(self._checkpoint, prompts, torch.device("cpu"))
        self._pending.update({sequence: logits[token_ids.index(sequence.token_ids[0])][0] for sequence in sequences})

    def replace_logits(self, logits: Tensor, rows: list[tuple[int, Sequence]]) -> None:
        for row, sequence in rows:
            if sequence.prompt_length == 1 and (exact_logits := self._pending.pop(sequence, None)) is not None:
                logits[row].copy_(exact_logits, non_blocking=True)
