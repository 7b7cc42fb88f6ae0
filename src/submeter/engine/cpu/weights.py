"""Weights in the kernels' layout: prepared once, kept on disk, and mapped so that replicas share them."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from submeter.engine.cpu.jit import Array
from submeter.engine.cpu.linear import GROUP_SIZE, float_matmul, int8_matmul, pack_floats, pack_int8
from submeter.engine.cpu.tiles import BFLOAT16, DOT_DEPTH, FLOAT16, LANES

_ALIGNMENT = 64
_CHUNK_ROWS = 4096
Tensors = Iterable[tuple[str, Any]]


def load_weights(tensors: Tensors, fingerprint: str, cache_dir: Path, *, exact: bool) -> dict[str, Array]:
    """`tensors` is read only if the cache lacks them. A matrix is packed unless its name ends in `embedding`."""
    identity = repr((fingerprint, exact, LANES, DOT_DEPTH))
    data_path = cache_dir / f"weights-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.bin"
    index_path = data_path.with_suffix(".json")
    with FileLock(data_path.with_suffix(".lock")):
        if not (index_path.exists() and data_path.exists()):
            _write_arrays(_pack_tensors(tensors, exact), data_path, index_path)
    with data_path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    locations = json.loads(index_path.read_bytes())
    return {name: np.ndarray(shape, dtype, memory, offset) for name, (shape, dtype, offset) in locations.items()}


def build_linear_layers(weights: dict[str, Array]) -> dict[str, Callable[[Array], Array]]:
    """Returns a function for each packed matrix, which applies it and its bias."""
    return {name: _build_linear_layer(weights, name) for name in weights if f"{name}.shape" in weights}


def _build_linear_layer(weights: dict[str, Array], name: str) -> Callable[[Array], Array]:
    packed, scales, bias = weights[name], weights.get(f"{name}.scales"), weights.get(f"{name}.bias")
    outputs, inputs = weights[f"{name}.shape"].tolist()

    def apply_linear(x: Array) -> Array:
        if inputs % GROUP_SIZE:
            x = np.pad(x, ((0, 0), (0, -inputs % GROUP_SIZE)))
        out = float_matmul(x, packed) if scales is None else int8_matmul(x, packed, scales)
        if outputs % LANES:
            out = np.ascontiguousarray(out[:, :outputs])
        if bias is not None:
            out += bias
        return out

    return apply_linear


def to_float32(array: Array) -> Array:
    if array.dtype == BFLOAT16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.view(np.float16).astype(np.float32) if array.dtype == FLOAT16 else array


def _pack_tensors(tensors: Tensors, exact: bool) -> Iterator[tuple[str, Array]]:
    # Imported here because torch takes seconds and 200 MB that a start from the cache does not need.
    import torch

    storage_dtypes = {torch.float32: torch.float32, torch.float16: torch.int16, torch.bfloat16: torch.uint16}
    for name, tensor in tensors:
        array = tensor.view(storage_dtypes[tensor.dtype]).numpy()
        if array.ndim == 1:
            yield name, to_float32(array)
        elif name.endswith("embedding"):
            yield name, array
            continue
        elif exact:
            yield name, pack_floats(array)
        else:
            chunks = (
                pack_int8(to_float32(array[start : start + _CHUNK_ROWS])) for start in range(0, len(array), _CHUNK_ROWS)
            )
            yield from zip((name, f"{name}.scales"), map(np.concatenate, zip(*chunks, strict=True)), strict=True)
        if array.ndim == 2:
            yield f"{name}.shape", np.array(array.shape)


def _write_arrays(arrays: Iterator[tuple[str, Array]], data_path: Path, index_path: Path) -> None:
    """The index is written last, and only once the data is on disk, so a crash leaves nothing that looks complete."""
    index_path.unlink(missing_ok=True)
    locations = {}
    with data_path.open("wb") as file:
        for name, array in arrays:
            locations[name] = (array.shape, array.dtype.str, file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR))
            array.tofile(file)
        os.fsync(file)
    temporary_path = index_path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(locations))
    temporary_path.replace(index_path)
