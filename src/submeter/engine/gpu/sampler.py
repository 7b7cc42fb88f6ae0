"""Samples on the device. Only token ids, and log-probabilities where they were requested, return to the host."""

import hashlib
import math
import random
from array import array
from collections.abc import Buffer, Callable, Iterable, Mapping, MutableMapping

import numpy as np
import torch
from torch import Tensor

from submeter.engine.core.model_runner import SamplerOutput, TokenLogprobs
from submeter.engine.core.sampling_params import MIN_TEMPERATURE
from submeter.engine.core.sequence import Sequence
from submeter.engine.gpu.kernels.launcher import KernelLauncher
from submeter.engine.gpu.kernels.sampling import ROW_PARAMETERS, draw_tokens
from submeter.engine.gpu.transfers import start_download, upload_array

LogitRows = list[tuple[int, Sequence]]
"""Sequences, each after the index of its row of logits."""
SeenTokens = MutableMapping[Sequence, bytearray]
"""For each sequence with a repetition penalty, one bit for each token id. The sampler keeps it up to date."""


def sample_tokens(
    launcher: KernelLauncher, logits: Tensor, rows: LogitRows, token_ids: Tensor, seen_tokens: SeenTokens
) -> Callable[[], SamplerOutput]:
    """Overwrites `logits`, and writes one id for each of `rows` to `token_ids`. The returned function waits."""
    device, vocab_size = logits.device, logits.shape[1]
    if not rows:
        wait_for_step = start_download(token_ids[:1])  # Keeps the host from running many steps ahead.
        return lambda: SamplerOutput(wait_for_step()[0][:0], {})
    top_counts = {
        index: count
        for index, (_, sequence) in enumerate(rows)
        if (count := sequence.sampling_params.top_logprobs) is not None
    }
    if top_counts:
        indexes, logit_rows = upload_array(np.array([[*top_counts], [rows[index][0] for index in top_counts]]), device)
        logprobs = logits[logit_rows].log_softmax(-1)
    # A sequence that finished during this step is still sampled, but its last token may be NON_FINITE_LOGITS.
    unfinished_rows = [(row, sequence) for row, sequence in rows if not sequence.is_finished]
    _apply_token_masks(logits, unfinished_rows)
    _apply_repetition_penalties(logits, unfinished_rows, seen_tokens)
    _apply_additive_terms(logits, unfinished_rows)
    parameters = np.array([_build_parameters(row, sequence, vocab_size) for row, sequence in rows], ROW_PARAMETERS)
    has_cutoffs = parameters["top_k"].any() or parameters["min_p"].any() or parameters["top_p"].min() < 1
    words = upload_array(parameters.view(np.int32).reshape(len(rows), -1), device)
    draw_tokens(launcher, logits, words, token_ids, has_cutoffs=bool(has_cutoffs))
    results = [token_ids[: len(rows)]]
    if top_counts:
        chosen = logprobs.gather(1, token_ids[indexes, None].clamp_min(0).long())[:, 0]
        results += [chosen, *logprobs.topk(min(max(top_counts.values()), vocab_size))]
    wait_for_results = start_download(*results)

    def wait_for_output() -> SamplerOutput:
        sampled_ids, *reports = wait_for_results()
        reported = {
            index: TokenLogprobs(logprob, list(zip(top_ids, top_logprobs, strict=True))[:count])
            for (index, count), logprob, top_logprobs, top_ids in zip(top_counts.items(), *reports, strict=True)
        }
        return SamplerOutput(sampled_ids, reported)

    return wait_for_output


def _build_parameters(row: int, sequence: Sequence, vocab_size: int) -> tuple[object, ...]:
    params = sequence.sampling_params
    if params.temperature < MIN_TEMPERATURE:
        return row, 0, (0, 0), 0, 1, 0
    if params.seed is None:
        bits = random.getrandbits(64)
    else:  # A function of the position alone, so neither the batch nor a preemption changes the stream.
        key = repr((params.seed, sequence.output_count)).encode()
        bits = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
    top_k = params.top_k if params.top_k < vocab_size else 0
    return row, top_k, divmod(bits, 2**32), params.temperature, params.top_p, params.min_p


def _upload_bit_rows(logits: Tensor, bit_rows: Mapping[int, Buffer]) -> tuple[Tensor, Tensor]:
    """Takes one bit for each token, by row. Returns the rows' indexes, and booleans [rows, vocab_size]."""
    device, vocab_size = logits.device, logits.shape[1]
    packed = np.stack([np.frombuffer(bits, np.uint8, -(-vocab_size // 8)) for bits in bit_rows.values()])
    unpacked = upload_array(packed, device)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device)
    return upload_array(np.array([*bit_rows]), device), unpacked.flatten(1)[:, :vocab_size].bitwise_and_(1).bool()


def _apply_token_masks(logits: Tensor, rows: LogitRows) -> None:
    masks = {row: mask for row, each in rows if each.wait_for_token_mask and (mask := each.wait_for_token_mask())}
    if masks:
        indexes, is_allowed = _upload_bit_rows(logits, masks)
        logits[indexes] = logits[indexes].masked_fill_(~is_allowed, -math.inf)


def _apply_repetition_penalties(logits: Tensor, rows: LogitRows, seen_tokens: SeenTokens) -> None:
    """Bit sets keep a step's cost independent of the prompts' lengths."""
    penalized = {row: sequence for row, sequence in rows if sequence.sampling_params.repetition_penalty != 1}
    if not penalized:
        return
    for sequence in penalized.values():
        if sequence not in seen_tokens:
            is_seen = np.bincount(np.array(sequence.token_ids), minlength=logits.shape[1]) > 0
            seen_tokens[sequence] = bytearray(np.packbits(is_seen, bitorder="little"))
        seen_tokens[sequence][sequence.token_ids[-1] // 8] |= 1 << sequence.token_ids[-1] % 8
    indexes, seen = _upload_bit_rows(logits, {row: seen_tokens[sequence] for row, sequence in penalized.items()})
    penalties = np.array([[each.sampling_params.repetition_penalty] for each in penalized.values()], np.float32)
    factors, values = upload_array(penalties, logits.device), logits[indexes]
    logits[indexes] = values.mul_(torch.where(values > 0, 1 / factors, factors).masked_fill_(~seen, 1))


def _apply_additive_terms(logits: Tensor, rows: LogitRows) -> None:
    """A token that occurs twice has two entries. Indexed assignment counts it once, and `index_add_` twice."""
    presence, frequency, bias = (_SparseValues(logits) for _ in range(3))
    for row, sequence in rows:
        params = sequence.sampling_params
        for values, penalty in ((presence, params.presence_penalty), (frequency, params.frequency_penalty)):
            if penalty:
                values.add_row(row, sequence.token_ids[sequence.prompt_length :], [-penalty])
        if params.logit_bias:
            bias.add_row(row, array("i", params.logit_bias), params.logit_bias.values())
    flat_logits = logits.view(-1)
    if entries := presence.upload():
        flat_logits[entries[0]] += entries[1]
    for entries in filter(None, (frequency.upload(), bias.upload())):
        flat_logits.index_add_(0, *entries)


class _SparseValues:
    """Collects values for some entries of the flattened logits."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._rows: list[tuple[np.ndarray, np.ndarray]] = []

    def add_row(self, row: int, token_ids: "array[int]", values: Iterable[float]) -> None:
        """`values` has one item for each token, or one for all."""
        indexes = np.array(token_ids, np.int64) + row * self._logits.shape[1]
        self._rows.append((indexes, np.broadcast_to(np.fromiter(values, np.float32), indexes.shape)))

    def upload(self) -> tuple[Tensor, Tensor] | None:
        if not any(len(indexes) for indexes, _ in self._rows):
            return None
        indexes, values = (
            upload_array(np.concatenate(parts), self._logits.device) for parts in zip(*self._rows, strict=True)
        )
        return indexes, values
