"""Draws tokens from logits without sorting them: a search for the cut-off, then a chunk, then a token in the chunk."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from submeter.engine.core import model_runner
from submeter.engine.gpu.kernels.launcher import KernelLauncher, wait_for_previous_kernel

ROW_PARAMETERS = np.dtype(
    [
        ("logit_row", "<i4"),
        ("top_k", "<i4"),
        ("random_bits", "<u4", 2),
        ("temperature", "<f4"),  # 0 selects the most likely token.
        ("top_p", "<f4"),
        ("min_p", "<f4"),
    ]
)
"""One record for each sampled sequence. The kernels read it as 32-bit words."""
_LOGIT_ROW, _TOP_K, _RANDOM_BITS, _TEMPERATURE, _TOP_P, _MIN_P = (
    tl.constexpr(int(field[1]) // 4) for field in dict(ROW_PARAMETERS.fields or {}).values()
)
_WORD_COUNT = tl.constexpr(ROW_PARAMETERS.itemsize // 4)
_NON_FINITE_LOGITS = tl.constexpr(model_runner.NON_FINITE_LOGITS)
_CHUNK_SIZE = tl.constexpr(4096)
_SCAN_SIZE = tl.constexpr(8192)
_MIN_LOG_WEIGHT = tl.constexpr(-40.0)
"""Tokens this far below the most likely one cannot be drawn with 24 random bits."""


@triton.jit
def _load_float(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _measure_above(
    logit_ptr: tl.tensor, pivot: tl.tensor, maximum: tl.tensor, inverse_temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the total weight of the logits from `pivot` up, the smallest of them, and the largest logit below.

    An `inverse_temperature` of 0 gives each the weight 1.
    """
    mass = tl.zeros((_SCAN_SIZE,), tl.float32)
    above, below = mass + float("inf"), mass - float("inf")
    for start in range(0, VOCAB_SIZE, _SCAN_SIZE):
        columns = start + tl.arange(0, _SCAN_SIZE)
        x = tl.load(logit_ptr + columns, columns < VOCAB_SIZE, -float("inf"))
        mass += tl.where(x >= pivot, tl.exp((x - maximum) * inverse_temperature), 0.0)
        above, below = tl.where((x >= pivot) & (x < above), x, above), tl.where((x < pivot) & (x > below), x, below)
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _find_cutoff(
    logit_ptr: tl.tensor, low: tl.tensor, maximum: tl.tensor, inverse_temperature: tl.tensor, target: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Bisects for the highest cut-off that keeps a weight of `target`. The bounds snap to logits, so it ends early."""
    high = maximum
    while low < high:
        pivot = (low + high) / 2
        pivot = tl.where((low < pivot) & (pivot < high), pivot, high)
        mass, above, below = _measure_above(logit_ptr, pivot, maximum, inverse_temperature, VOCAB_SIZE)
        low, high = tl.where(mass >= target, above, low), tl.where(mass >= target, high, below)
    return low


@triton.jit
def _cutoff_kernel(
    logit_ptr: tl.tensor, parameter_ptr: tl.tensor, cutoff_ptr: tl.tensor, VOCAB_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[rows, VOCAB_SIZE] -> [sequences]: the lowest logit that top-k, top-p and min-p keep."""
    wait_for_previous_kernel(USE_PDL)
    parameter_ptr += tl.program_id(0) * _WORD_COUNT
    logit_ptr += tl.load(parameter_ptr + _LOGIT_ROW) * VOCAB_SIZE
    top_k, top_p = tl.load(parameter_ptr + _TOP_K), _load_float(parameter_ptr + _TOP_P)
    temperature = _load_float(parameter_ptr + _TEMPERATURE)
    maximum = _measure_above(logit_ptr, float("inf"), 0.0, 0.0, VOCAB_SIZE)[2]
    cutoff = maximum + temperature * _MIN_LOG_WEIGHT
    if top_k > 0:
        cutoff = _find_cutoff(logit_ptr, cutoff, maximum, 0.0, top_k.to(tl.float32), VOCAB_SIZE)
    if (top_p < 1) & (temperature > 0):
        total = _measure_above(logit_ptr, cutoff, maximum, 1 / temperature, VOCAB_SIZE)[0]
        cutoff = _find_cutoff(logit_ptr, cutoff, maximum, 1 / temperature, top_p * total, VOCAB_SIZE)
    log_min_p = tl.maximum(tl.log(_load_float(parameter_ptr + _MIN_P)), _MIN_LOG_WEIGHT)
    tl.store(cutoff_ptr + tl.program_id(0), tl.maximum(cutoff, maximum + tl.minimum(log_min_p, 0.0) * temperature))


@triton.jit
def _compute_weights(x: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Relative to the largest of `x`. At a temperature of 0 only the largest have any weight."""
    maximum = tl.max(x)
    return tl.where(x == maximum, 1.0, tl.exp((x - maximum) / tl.maximum(temperature, 1e-30)))


@triton.jit
def _load_chunk(
    logit_ptr: tl.tensor, parameter_ptr: tl.tensor, cutoff_ptr: tl.tensor, chunk: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """NaN is returned as infinity, and a logit under the cut-off as minus infinity."""
    columns = chunk * _CHUNK_SIZE + tl.arange(0, _CHUNK_SIZE)
    x = tl.load(
        logit_ptr + tl.load(parameter_ptr + _LOGIT_ROW) * VOCAB_SIZE + columns, columns < VOCAB_SIZE, -float("inf")
    )
    if cutoff_ptr is not None:
        x = tl.where(x < tl.load(cutoff_ptr + tl.program_id(0)), -float("inf"), x)
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _draw_index(weights: tl.tensor, random_bits: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """The first index whose running sum reaches a uniform share of the total. At a temperature of 0, the first."""
    share = tl.where(temperature > 0, ((random_bits & 0xFFFFFF).to(tl.float32) + 1) * 2.0**-24, 0.0)
    sums = tl.where(weights > 0, tl.cumsum(weights), -1.0)
    return tl.min(tl.where(sums >= share * tl.max(sums), tl.arange(0, weights.shape[0]), weights.shape[0] - 1))


@triton.jit
def _summarize_kernel(
    logit_ptr: tl.tensor, parameter_ptr: tl.tensor, cutoff_ptr: tl.tensor, summary_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[rows, VOCAB_SIZE] -> [sequences, chunks, 2]: each chunk's largest logit, and its weight relative to that."""
    wait_for_previous_kernel(USE_PDL)
    parameter_ptr += tl.program_id(0) * _WORD_COUNT
    x = _load_chunk(logit_ptr, parameter_ptr, cutoff_ptr, tl.program_id(1), VOCAB_SIZE)
    summary_ptr += 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(summary_ptr, tl.max(x))
    tl.store(summary_ptr + 1, tl.sum(_compute_weights(x, _load_float(parameter_ptr + _TEMPERATURE))))


@triton.jit
def _draw_kernel(
    logit_ptr: tl.tensor, parameter_ptr: tl.tensor, cutoff_ptr: tl.tensor, summary_ptr: tl.tensor,
    token_id_ptr: tl.tensor, VOCAB_SIZE: tl.constexpr, CHUNK_COUNT: tl.constexpr, BLOCK_CHUNKS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """[sequences, CHUNK_COUNT, 2] -> [sequences]"""
    wait_for_previous_kernel(USE_PDL)
    parameter_ptr += tl.program_id(0) * _WORD_COUNT
    temperature, chunks = _load_float(parameter_ptr + _TEMPERATURE), tl.arange(0, BLOCK_CHUNKS)
    summary_ptrs = summary_ptr + 2 * (tl.program_id(0) * CHUNK_COUNT + chunks)
    maximums = tl.load(summary_ptrs, chunks < CHUNK_COUNT, -float("inf"))
    weights = _compute_weights(maximums, temperature) * tl.load(summary_ptrs + 1, chunks < CHUNK_COUNT, 0.0)
    chunk = _draw_index(weights, tl.load(parameter_ptr + _RANDOM_BITS), temperature)
    weights = _compute_weights(_load_chunk(logit_ptr, parameter_ptr, cutoff_ptr, chunk, VOCAB_SIZE), temperature)
    token_id = chunk * _CHUNK_SIZE + _draw_index(weights, tl.load(parameter_ptr + _RANDOM_BITS + 1), temperature)
    is_finite = tl.abs(tl.max(maximums)) < float("inf")
    tl.store(token_id_ptr + tl.program_id(0), tl.where(is_finite, token_id, _NON_FINITE_LOGITS))


def draw_tokens(
    launcher: KernelLauncher, logits: Tensor, parameters: Tensor, token_ids: Tensor, *, has_cutoffs: bool
) -> None:
    """Writes a token id for each `ROW_PARAMETERS` record. `has_cutoffs` is whether any sets top-k, top-p or min-p."""
    sequence_count, vocab_size = len(parameters), logits.shape[1]
    chunk_count, cutoffs = triton.cdiv(vocab_size, _CHUNK_SIZE.value), None
    if has_cutoffs:
        cutoffs = logits.new_empty(sequence_count)
        launcher.launch(_cutoff_kernel, (sequence_count,), logits, parameters, cutoffs, vocab_size, num_warps=16)
    arguments = (logits, parameters, cutoffs, logits.new_empty(sequence_count, chunk_count, 2, dtype=torch.float32))
    launcher.launch(_summarize_kernel, (sequence_count, chunk_count), *arguments, vocab_size)
    launcher.launch(
        _draw_kernel, (sequence_count,), *arguments, token_ids, vocab_size, chunk_count,
        triton.next_power_of_2(chunk_count + 1), num_warps=8,
    )  # fmt: skip
