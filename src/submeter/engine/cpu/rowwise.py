"""Kernels that process each token's row independently."""

import math

import numpy as np
from numba import prange

from submeter.engine.cpu.jit import Array, Tile, inline, kernel
from submeter.engine.cpu.tiles import LANES, lane_sum, load, maximum, power_of_two, round_to_nearest, store, zeros

LOG2_E = 1 / math.log(2)
# 2**f for |f| <= 1/2, to float32 rounding, with 2**0 exactly 1.
_FRACTIONS = np.cos(np.linspace(0, np.pi, 64)) / 2
_COEFFICIENTS = tuple(np.polyfit(_FRACTIONS, np.expm1(_FRACTIONS / LOG2_E) / _FRACTIONS, 4).astype(np.float32))


@inline
def exp2(x: Tile) -> Tile:
    """2**x for x <= 127."""
    x = maximum(x, -127)
    integer_part = round_to_nearest(x)
    f = x - integer_part
    a, b, c, d, e = _COEFFICIENTS
    return (((((a * f + b) * f + c) * f + d) * f + e) * f + 1) * power_of_two(integer_part)


@inline
def inverse_rms(x: Array, row: int, start: int, width: int, epsilon: float) -> np.float32:
    squares = zeros(1)
    tail = start + width - width % LANES
    for i in range(start, tail, LANES):
        chunk = load(x, (row, i), LANES)
        squares = squares + chunk * chunk
    total = lane_sum(squares)
    for i in range(tail, start + width):
        total += x[row, i] * x[row, i]
    return np.float32(1 / math.sqrt(total / width + epsilon))


@kernel
def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    """`x` and the result are [rows, hidden_size]."""
    out = np.empty_like(x)
    for row in prange(len(x)):
        scale = inverse_rms(x, row, 0, len(weight), epsilon)
        for i in range(len(weight)):
            out[row, i] = x[row, i] * scale * weight[i]
    return out


@kernel
def layer_norm(x: Array, residual: Array, weight: Array, bias: Array, epsilon: float) -> Array:
    """Normalizes `x + residual`. Both are [rows, hidden_size], as the result is."""
    width = len(weight)
    tail = width - width % LANES
    out = np.empty_like(x)
    for row in prange(len(x)):
        for i in range(width):
            out[row, i] = x[row, i] + residual[row, i]
        sums = zeros(1)
        for i in range(0, tail, LANES):
            sums = sums + load(out, (row, i), LANES)
        total = lane_sum(sums)
        for i in range(tail, width):
            total += out[row, i]
        mean = np.float32(total / width)
        for i in range(width):
            out[row, i] -= mean
        scale = inverse_rms(out, row, 0, width, epsilon)
        for i in range(width):
            out[row, i] = out[row, i] * scale * weight[i] + bias[i]
    return out


@kernel
def gelu(x: Array) -> Array:
    """In place, on [rows, a multiple of `LANES`]. The normal distribution's tail is Abramowitz and Stegun's 7.1.26."""
    for row in prange(len(x)):
        for i in range(0, x.shape[1], LANES):
            value = load(x, (row, i), LANES)
            magnitude = maximum(value, 0 - value)
            t = 1 / (1 + magnitude * (0.3275911 / math.sqrt(2)))
            polynomial = ((((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
            store(
                x,
                (row, i),
                maximum(value, 0) - 0.5 * magnitude * polynomial * exp2(magnitude * magnitude * (-LOG2_E / 2)),
            )
    return x


@kernel
def silu_gate(gate_up: Array) -> Array:
    """`gate_up` is [rows, 2 x intermediate_size]. Returns SiLU of its first half, multiplied by its second half."""
    width = gate_up.shape[1] // 2
    tail = width - width % LANES
    out = np.empty((len(gate_up), width), np.float32)
    for row in prange(len(gate_up)):
        for i in range(0, tail, LANES):
            gate = load(gate_up, (row, i), LANES)
            sigmoid = 1 / (1 + exp2(0 - maximum(gate * LOG2_E, -126)))
            store(out, (row, i), gate * sigmoid * load(gate_up, (row, width + i), LANES))
        for i in range(tail, width):
            out[row, i] = gate_up[row, i] / (1 + math.exp(-gate_up[row, i])) * gate_up[row, width + i]
    return out
