"""A model's weights on the device, loaded and quantized one tensor at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from submeter.engine.gpu.kernels.matmul import Linear
from submeter.engine.gpu.kernels.quantization import pad_to_rotation, quantize_weight
from submeter.engine.models.checkpoint import Checkpoint
from submeter.engine.models.config import ModelConfig

GATED_PROJECTION = "gate_up_proj"
_ALIGNMENT = 256
_SLAB_ELEMENTS = 2**24
"""Quantizing takes a few float32 copies of this many weights at a time."""


class Arithmetic(NamedTuple):
    weights: torch.dtype
    """Also the dtype of each projection's input."""
    cache: torch.dtype
    activations: torch.dtype
    """Between kernels. The residual stream and the logits are always float32."""

    def describe(self) -> str:
        weights, cache = (str(dtype).removeprefix("torch.") for dtype in (self.weights, self.cache))
        return weights if weights == cache else f"{weights} with a {cache} cache"


def list_projections(config: ModelConfig) -> dict[str, tuple[int, tuple[int, ...]]]:
    """Each layer's fused projections by name, with the input size and the parts' output sizes."""
    input_sizes = {"o_proj": config.num_heads * config.head_dim, "down_proj": config.intermediate_size}
    return {
        f"{layer}.{kind}": (input_sizes.get(kind, config.hidden_size), part_sizes)
        for layer in range(config.num_layers)
        for kind, part_sizes in config.projection_parts.items()
    }


def get_stored_input_size(input_size: int, arithmetic: Arithmetic) -> int:
    return pad_to_rotation(input_size) if arithmetic.weights == torch.int8 else input_size


def reorder_outputs(name: str, tensor: Tensor) -> Tensor:
    """Alternates the gate's outputs with the up projection's along axis 0, so that one tile holds both."""
    return torch.stack(tensor.chunk(2), 1).flatten(0, 1) if name.endswith(GATED_PROJECTION) else tensor


def estimate_weight_bytes(config: ModelConfig, arithmetic: Arithmetic) -> int:
    matrix_elements = sum(map(math.prod, _list_matrix_shapes(config, arithmetic).values()))
    table_elements = config.vocab_size * config.hidden_size
    return matrix_elements * arithmetic.weights.itemsize + table_elements * arithmetic.activations.itemsize


def _list_linears(config: ModelConfig) -> dict[str, tuple[int, tuple[int, ...]]]:
    return {"lm_head": (config.hidden_size, (config.vocab_size,)), **list_projections(config)}


def _list_matrix_shapes(config: ModelConfig, arithmetic: Arithmetic) -> dict[str, tuple[int, int]]:
    return {
        name: (sum(part_sizes), get_stored_input_size(input_size, arithmetic))
        for name, (input_size, part_sizes) in _list_linears(config).items()
    }


@dataclass(frozen=True)
class DeviceWeights:
    embedding: Tensor
    linears: dict[str, Linear]
    norms: dict[str, Tensor]
    """float32"""
    smoothing: dict[str, Tensor]
    """For each int8 projection, the factors that its input channels are divided by. They stay on the host."""


def load_weights(
    checkpoint: Checkpoint, arithmetic: Arithmetic, smoothing: Mapping[str, Tensor], device: torch.device
) -> DeviceWeights:
    shapes = _list_matrix_shapes(checkpoint.config, arithmetic)
    # One allocation, before any temporary: matrices placed in the gaps that those leave would waste gigabytes.
    sizes = [math.prod(shape) + -math.prod(shape) % _ALIGNMENT for shape in shapes.values()]
    regions = torch.split(torch.empty(sum(sizes), dtype=arithmetic.weights, device=device), sizes)
    embedding = checkpoint["embedding"].to(arithmetic.activations).to(device)
    used_smoothing, linears = dict(smoothing) if arithmetic.weights == torch.int8 else {}, {}
    for (name, (_, part_sizes)), region in zip(_list_linears(checkpoint.config).items(), regions, strict=True):
        weight = region[: math.prod(shapes[name])].view(shapes[name])
        linears[name] = _load_linear(checkpoint, name, part_sizes, weight, used_smoothing.get(name))
    norms = {name: checkpoint[name].to(device, torch.float32) for name in checkpoint if name.endswith("norm")}
    return DeviceWeights(embedding, linears, norms, used_smoothing)


def _load_linear(
    checkpoint: Checkpoint, name: str, part_sizes: tuple[int, ...], weight: Tensor, smoothing: Tensor | None
) -> Linear:
    """Fills `weight`, which is int8 if there is a `smoothing`."""
    stored, device, scales = checkpoint[name], weight.device, None
    order = reorder_outputs(name, torch.arange(len(stored))).argsort().to(device)
    if smoothing is not None:
        scales, smoothing = torch.empty(len(stored), device=device), smoothing.to(device)
    slab_rows = max(_SLAB_ELEMENTS // stored.shape[1], 1)
    for rows, slab in zip(torch.split(order, slab_rows), torch.split(stored, slab_rows), strict=True):
        if scales is None or smoothing is None:
            weight[rows] = slab.to(device, weight.dtype)
        else:
            weight[rows], scales[rows] = quantize_weight(slab.to(device), smoothing)
    bias = checkpoint.get(f"{name}.bias")
    bias = None if bias is None else reorder_outputs(name, bias).to(device, torch.float32)
    return Linear(weight, scales, bias, part_sizes, name.endswith(GATED_PROJECTION))
