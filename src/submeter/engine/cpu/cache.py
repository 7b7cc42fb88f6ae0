"""The rotary embedding, and writes to the paged key/value cache.

One layer's keys are [block, head, channel, token] and its values [block, head, token, channel], so both of attention's
products run along tile lanes.

Unless the precision is exact, they hold integers with a scale for each token, and these multiply in pairs: keys
are [block, head, pair of channels, token x 2] and values [block, head, pair of tokens, channel x 2]. Values are int8.
Keys are int16, and all have the same L2 norm so that no score can overflow.
"""

import numpy as np
from numba import prange

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.cpu.jit import Array, helper, inline, kernel
from submeter.engine.cpu.rowwise import inverse_rms
from submeter.engine.cpu.tiles import lane_max, load, maximum, store

Cache = tuple[Array, Array, Array]
"""Keys, values, and their scales as [block, head, KEY or VALUE, token]."""
KEY, VALUE = range(2)
_QUANTIZED_NORM = 32_000
_CHUNK_SIZE = 16


@inline
def is_quantized(cache: Cache) -> bool:
    return cache[0].itemsize == 2


@helper
def _rotate_head(
    qkv: Array, row: int, head: int, cos_sin: Array, qk_norm: Array, norm_index: int, epsilon: float
) -> None:
    half = cos_sin.shape[2]
    values = qkv[row, 2 * half * head : 2 * half * (head + 1)]
    if len(qk_norm):
        scale = inverse_rms(qkv, row, 2 * half * head, 2 * half, epsilon)
        for i in range(2 * half):
            values[i] *= scale * qk_norm[2 * half * norm_index + i]
    start, tail = 2 * half * head, half - half % _CHUNK_SIZE
    for i in range(0, tail, _CHUNK_SIZE):
        a, b = load(qkv, (row, start + i), _CHUNK_SIZE), load(qkv, (row, start + half + i), _CHUNK_SIZE)
        cosines, sines = load(cos_sin, (row, 0, i), _CHUNK_SIZE), load(cos_sin, (row, 1, i), _CHUNK_SIZE)
        store(qkv, (row, start + i), a * cosines - b * sines)
        store(qkv, (row, start + half + i), b * cosines + a * sines)
    first, second, cos, sin = values[:half], values[half:], cos_sin[row, 0], cos_sin[row, 1]
    for i in range(tail, half):
        first[i], second[i] = first[i] * cos[i] - second[i] * sin[i], second[i] * cos[i] + first[i] * sin[i]


@helper
def quantize_by_norm(qkv: Array, row: int, start: int, head_dim: int) -> np.float32:
    """Rounds a key or query to integers with the norm `_QUANTIZED_NORM`, in place, and returns their scale."""
    multiplier = inverse_rms(qkv, row, start, head_dim, 1e-30) * np.float32(_QUANTIZED_NORM / np.sqrt(head_dim))
    return _scale_and_round(qkv[row, start : start + head_dim], multiplier)


@helper
def _quantize_to_int8(qkv: Array, row: int, start: int, head_dim: int) -> np.float32:
    max_magnitude, tail = np.float32(1e-30), start + head_dim - head_dim % _CHUNK_SIZE
    for i in range(start, tail, _CHUNK_SIZE):
        chunk = load(qkv, (row, i), _CHUNK_SIZE)
        max_magnitude = max(max_magnitude, lane_max(maximum(chunk, 0 - chunk)))
    for i in range(tail, start + head_dim):
        max_magnitude = max(max_magnitude, abs(qkv[row, i]))
    return _scale_and_round(qkv[row, start : start + head_dim], np.float32(127) / max_magnitude)


@helper
def _scale_and_round(values: Array, multiplier: np.float32) -> np.float32:
    for i in range(len(values)):
        values[i] = np.rint(values[i] * multiplier)
    return np.float32(1) / multiplier


@helper
def _write_slot(qkv: Array, row: int, start: int, head_dim: int, cache: Cache, head: int, slot: int) -> None:
    keys, values, scales = cache
    block, token = divmod(slot, BLOCK_SIZE)
    value_start = start + keys.shape[1] * head_dim
    key, value = qkv[row, start:], qkv[row, value_start:]
    if is_quantized(cache):
        scales[block, head, KEY, token] = quantize_by_norm(qkv, row, start, head_dim)
        scales[block, head, VALUE, token] = _quantize_to_int8(qkv, row, value_start, head_dim)
        key_pairs, value_pairs = keys[block, head, :, 2 * token :], values[block, head, token // 2, token % 2 :]
        for i in range(head_dim // 2):
            key_pairs[i, 0], key_pairs[i, 1] = key[2 * i], key[2 * i + 1]
        for i in range(head_dim):
            value_pairs[2 * i] = value[i]
    else:
        for i in range(head_dim):
            keys[block, head, i, token], values[block, head, token, i] = key[i], value[i]


@kernel
def rotate_and_cache(qkv: Array, cos_sin: Array, qk_norm: Array, epsilon: float, slots: Array, cache: Cache) -> None:
    """Normalizes and rotates `qkv` in place, and writes each row's key and value at its index in `slots`.

    `qkv` is [rows, (heads + 2 x kv_heads) x head_dim], `cos_sin` [rows, 2, head_dim / 2], and `qk_norm` either
    [2 x head_dim] or empty.
    """
    keys, values, scales = cache
    kv_heads, head_dim = keys.shape[1], 2 * cos_sin.shape[2]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    for row in prange(len(qkv)):
        for head in range(heads + kv_heads):
            _rotate_head(qkv, row, head, cos_sin, qk_norm, head >= heads, epsilon)
        for head in range(kv_heads):
            _write_slot(qkv, row, (heads + head) * head_dim, head_dim, (keys, values, scales), head, slots[row])
