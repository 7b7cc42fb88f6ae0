"""Selects the kernels behind torch's `scaled_dot_product_attention`."""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel

SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN, which torch prefers on Hopper and Blackwell. It builds a plan for each shape, and ours rarely repeat."""


def select_sdpa_backends() -> AbstractContextManager[object]:
    return sdpa_kernel(SDPA_BACKENDS)
