"""The GPU runner's int8 arithmetic in plain torch, so that its error can be measured on any machine."""

import torch
from torch.nn import functional

from submeter.engine.gpu.kernels.quantization import ROTATION_SIZE, build_hadamard, quantize_weight
from submeter.engine.gpu.reference import ReferenceOps, build_step


def round_to_bfloat16(x):
    return x.bfloat16().float()


def round_to_int8(x):
    """With one scale for each row. The result is scaled back."""
    scales = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (x / scales).round() * scales


def rotate_groups(x):
    size = ROTATION_SIZE.value
    padded = functional.pad(round_to_bfloat16(x), (0, -x.shape[-1] % size))
    return (padded.view(-1, size) @ build_hadamard(x.device, x.dtype)).view_as(padded)


class Int8Ops(ReferenceOps):
    """Rounds wherever the kernels do, except for the softmax weights."""

    smoothing = None

    def apply_linear(self, x, name):
        return super().apply_linear(round_to_int8(rotate_groups(x / self.smoothing[name])), name)

    def multiply_slab(self, x, weight, name):
        levels, scales = quantize_weight(weight, self.smoothing[name])
        return functional.linear(x, levels * scales[:, None])

    def project(self, x, name, **options):
        output = super().project(x, name, **options)
        return output if name == "lm_head" else round_to_bfloat16(output)

    def split_and_rotate(self, qkv, layer):
        queries, keys, values = super().split_and_rotate(qkv, layer)
        inverse = build_hadamard(qkv.device, qkv.dtype) / ROTATION_SIZE.value
        queries, keys = (
            (round_to_int8(rotate_groups(x)).view(-1, len(inverse)) @ inverse).view(*x.shape[:2], -1)[..., : x.shape[2]]
            for x in (queries, keys)
        )
        return queries, keys, round_to_int8(values)

    def attend(self, qkv, layer):
        return round_to_bfloat16(super().attend(qkv, layer))


def simulate_int8_logits(checkpoint, smoothing, prompts):
    ops = Int8Ops(*build_step(checkpoint, prompts, torch.device("cpu")))
    ops.smoothing = smoothing
    return checkpoint.config.compute_logits(ops).split([len(prompt.token_ids) for prompt in prompts])
