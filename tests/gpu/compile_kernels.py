"""Compiles every kernel for the compute capabilities in the arguments, with no GPU. Prints one JSON line for each."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from submeter.engine.gpu.autotune import list_tiles
from submeter.engine.gpu.kernels import activations, attention, embedding, kv_cache, lora, matmul, sampling
from submeter.engine.gpu.kernels.launcher import KernelLauncher

SHARED_MEMORY_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
MMA = re.compile(r"\b(wg)?mma\.")
CONFIG = SimpleNamespace(num_kv_heads=8, head_dim=128)


def allocate(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def launch_kernels(launcher, dtype):
    """Each kernel with Llama 3.1 8B's row sizes and with all its optional stages."""
    half, indexes = torch.bfloat16, allocate(16, 16, dtype=torch.int32)
    hadamard, vector = allocate(64, 64, dtype=half), allocate(4096)
    gains = allocate(1, 4096)
    pages = lora.ProjectionPages(allocate(1, 32, 4096, dtype=dtype), allocate(1, 256, 16, dtype=half), gains, gains)
    adapters = lora.AdapterBatch(pages, indexes, indexes, indexes)
    options = {"dtype": dtype, "channel_scales": vector, "hadamard": hadamard, "epsilon": 1e-5, "adapters": adapters}
    residual = activations.ResidualStream(allocate(16, 4096), allocate(2, 16, 4096))
    rows, scales = activations.prepare_rows(launcher, residual, **options)
    linear = matmul.Linear(allocate(256, 4096, dtype=dtype), scales, vector, (128, 128), is_gated=True)
    tiles = list_tiles(launcher, "gate_up_proj", linear, 2048)
    tile = max(tiles, key=lambda each: (each.block_m + each.block_n) * each.block_k_bytes * each.num_stages)
    matmul.multiply(launcher, rows, scales, linear, tile, linear.allocate_output(16, tile, half), adapters)

    cache = kv_cache.LayerCache.allocate(CONFIG, (1,), dtype, torch.device("cpu"))
    options = {"rope_table": allocate(1, 2, 64), "qk_norm": vector, "epsilon": 1e-5, "hadamard": hadamard}
    qkv = allocate(16, 6144, dtype=half)
    queries = kv_cache.apply_rope_and_write_cache(launcher, qkv, cache, positions=indexes, slots=indexes, **options)
    # One phase for each dtype, since compiling takes seconds.
    config, row_starts = ((16, 2, 3), indexes[0]) if dtype == torch.int8 else ((64, 4, 3), None)
    options = {"tile_list": attention.TileList(indexes, indexes, 1, row_starts), "window": 4096}
    options |= {"block_tables": indexes, "config": attention.AttentionConfig(*config)}
    attention.attend_tiles(launcher, queries, cache, allocate(16, 32, 128, dtype=half), **options)
    if dtype == torch.int8:
        embedding.embed_tokens(launcher, indexes[0], indexes, allocate(1, 4096, dtype=half))
        sampling.draw_tokens(launcher, allocate(1, 128256), indexes, indexes, has_cutoffs=True)


def compile_kernels(capability):
    target = GPUTarget("cuda", capability, 32)
    # Triton keeps its compiled kernels by device index, so each capability gets its own.
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: capability}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_stream=lambda _: 0))

    class ReportingLauncher(KernelLauncher):
        def launch(self, *arguments, **options):
            kernel = super().launch(*arguments, **options)
            report = {
                "capability": capability,
                "name": kernel.name,
                "uses_tensor_cores": bool(MMA.search(kernel.asm["ptx"])),
            }
            print(json.dumps(report | {"spare_shared_bytes": self.shared_memory_bytes - kernel.metadata.shared}))

    for dtype in (torch.int8, torch.bfloat16):
        launch_kernels(ReportingLauncher(capability, 100, SHARED_MEMORY_BYTES[capability], is_compile_only=True), dtype)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_kernels(int(argument))
