"""The rotated int8 format, for weights in torch and for activations in Triton.

Each group of `ROTATION_SIZE` input channels is multiplied by a Hadamard matrix, in weights and activations alike. That
leaves their product unchanged and spreads an outlier over its group. Each row then has one scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

ROTATION_SIZE = tl.constexpr(64)
_ROUNDING_OFFSET = tl.constexpr(1.5 * 2**23)


def build_hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The entries are +1 and -1, which are exact in 16 bits. Two rotated rows' product is `ROTATION_SIZE` too large."""
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION_SIZE.value:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, dtype)


def pad_to_rotation(size: int) -> int:
    return size + -size % int(ROTATION_SIZE.value)


def quantize_weight(weight: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 [outputs, padded inputs] and float32 scales [outputs], for inputs divided by `smoothing`."""
    size = ROTATION_SIZE.value
    padded = functional.pad(weight.float() * smoothing, (0, -weight.shape[1] % size))
    rotated = (padded.view(-1, size) @ (build_hadamard(weight.device, torch.float32) / size)).view_as(padded)
    scales = rotated.abs().amax(1).clamp_min(1e-30) / 127
    return rotated.div_(scales[:, None]).round_().to(torch.int8), scales


@triton.jit
def rotate_groups(x: tl.tensor, hadamard_ptr: tl.tensor) -> tl.tensor:
    """x: [groups, ROTATION_SIZE]. Returns float32."""
    lanes = tl.arange(0, ROTATION_SIZE)
    hadamard = tl.load(hadamard_ptr + lanes[:, None] * ROTATION_SIZE + lanes[None, :])
    return tl.dot(x.to(hadamard.dtype), hadamard)


@triton.jit
def compute_row_scales(x: tl.tensor) -> tl.tensor:
    """[rows, channels] -> [rows, 1]. A row with NaN gets an infinite scale, so that the overflow reaches the logits."""
    magnitudes = tl.where(x == x, tl.abs(x), float("inf"))
    return tl.maximum(tl.max(magnitudes, 1, keep_dims=True), 1e-30) / 127


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """The addition leaves the nearest integer in the low mantissa bits, and is faster than a conversion."""
    return (x + _ROUNDING_OFFSET).to(tl.int32, bitcast=True).to(tl.int8)
