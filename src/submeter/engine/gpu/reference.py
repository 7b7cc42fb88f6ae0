"""Forward passes in plain float32 torch that read one matrix at a time from the checkpoint, so any model fits."""

from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from submeter.engine.adapters.peft_loader import AdapterWeights
from submeter.engine.core.block_pool import count_blocks
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.gpu.torch_ops import TorchBackend, TorchOps
from submeter.engine.models.checkpoint import Checkpoint

_SLAB_ELEMENTS = 2**24
_MIN_RELATIVE_POWER = 1e-4
"""Bounds the smoothing of a channel that the calibration text leaves idle, or whose weights are all zero."""


class Prompt(NamedTuple):
    token_ids: list[int]
    adapter: AdapterWeights | None = None


class ReferenceOps(TorchOps):
    def apply_linear(self, x: Tensor, name: str) -> Tensor:
        """Converts the weights in slabs, since a large model's output head takes gigabytes in float32."""
        backend = self.backend
        slabs = torch.split(backend.weights[name], max(_SLAB_ELEMENTS // x.shape[1], 1))
        output = torch.cat([self.multiply_slab(x, slab.to(backend.device).float(), name) for slab in slabs], 1)
        return output + backend.get_weight(f"{name}.bias") if f"{name}.bias" in backend.weights else output

    def multiply_slab(self, x: Tensor, weight: Tensor, name: str) -> Tensor:
        """`weight` is some rows of the projection `name`."""
        return functional.linear(x, weight)


class _CalibrationOps(ReferenceOps):
    def __init__(self, backend: TorchBackend, batch: ForwardBatch) -> None:
        super().__init__(backend, batch)
        self.smoothing: dict[str, Tensor] = {}
        self._weight_powers: list[Tensor] = []

    def apply_linear(self, x: Tensor, name: str) -> Tensor:
        self._weight_powers.clear()
        output = super().apply_linear(x, name)
        # Each row has its own int8 scale, so each counts equally, however large its activations are.
        powers = functional.normalize(x).square().sum(0), torch.stack(self._weight_powers).sum(0)
        input_power, weight_power = (
            (each / each.median()).nan_to_num(1, 1).clamp_min(_MIN_RELATIVE_POWER) for each in powers
        )
        self.smoothing[name] = (input_power / weight_power).pow(0.25).cpu()
        return output

    def multiply_slab(self, x: Tensor, weight: Tensor, name: str) -> Tensor:
        self._weight_powers.append(weight.square().sum(0))
        return super().multiply_slab(x, weight, name)


def build_step(
    checkpoint: Checkpoint, prompts: list[Prompt], device: torch.device
) -> tuple[TorchBackend, ForwardBatch]:
    """One step that computes the logits of every token of `prompts`."""
    block_counts = [count_blocks(len(prompt.token_ids)) for prompt in prompts]
    backend = TorchBackend(checkpoint.config, checkpoint, sum(block_counts), torch.float32, str(device))
    block_ids, token_counts = count(), {}
    adapters = {id(each): each for _, each in prompts if each}
    prepared_adapters = {key: backend.prepare_adapter(each) for key, each in adapters.items()}
    for (token_ids, adapter), block_count in zip(prompts, block_counts, strict=True):
        sequence = Sequence(token_ids, adapter=prepared_adapters.get(id(adapter)))
        sequence.block_ids, token_counts[sequence] = list(islice(block_ids, block_count)), len(token_ids)
    return backend, ForwardBatch.from_sequences(token_counts, all_logits=True)


def compute_reference_logits(checkpoint: Checkpoint, prompts: list[Prompt], device: torch.device) -> list[Tensor]:
    """Returns [tokens, vocab_size] on the host for each prompt."""
    logits: Tensor = checkpoint.config.compute_logits(ReferenceOps(*build_step(checkpoint, prompts, device)))
    return list(torch.split(logits.cpu(), [len(prompt.token_ids) for prompt in prompts]))


def compute_smoothing(checkpoint: Checkpoint, prompts: list[Prompt], device: torch.device) -> dict[str, Tensor]:
    """For each projection, a factor for each input channel that evens out its inputs' and its weights' magnitudes.

    Inputs are divided by it and weights multiplied, which leaves the product unchanged and lowers the rounding error.
    """
    checkpoint.config.compute_logits(ops := _CalibrationOps(*build_step(checkpoint, prompts, device)))
    return ops.smoothing
