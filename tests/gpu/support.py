from dataclasses import replace

import numpy as np
import pytest
import torch

from submeter.core.worker import WorkerSpec
from submeter.engine.gpu.kernels.launcher import KernelLauncher
from submeter.engine.gpu.loader import RunnerLoader
from submeter.engine.gpu.weights import Arithmetic, list_projections
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.checkpoint import Checkpoint
from submeter.engine.models.config import ModelConfig

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HALF = torch.bfloat16 if HAS_GPU else torch.float16
ARITHMETICS = {
    "int8": Arithmetic(torch.int8, torch.int8, HALF),
    "int8-weights": Arithmetic(torch.int8, HALF, HALF),
    "half": Arithmetic(HALF, HALF, HALF),
}
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# The interpreter computes masked lanes with NumPy, which warns of their infinities.
ignore_interpreter_warnings = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning:triton")


def build_launcher():
    return KernelLauncher.for_device(DEVICE) if HAS_GPU else KernelLauncher(0, 1, 2**17)


def build_loader(directory, memory_bytes=2**31, **fields):
    spec = WorkerSpec(
        source=str(directory), revision=None, secret="", cache_dir=str(directory), **{"kv_cache_tokens": 1024} | fields
    )
    checkpoint = Checkpoint(directory, ModelConfig.from_directory(directory))
    return RunnerLoader(
        spec,
        checkpoint,
        Tokenizer(directory),
        DEVICE,
        build_launcher(),
        memory_bytes,
        directory,
        HALF,
        tunes_kernels=False,
    )


def build_runner(directory, arithmetic, **limits):
    """Skips the load-time check. The smoothing factors are random, since any factors must give the same logits."""
    loader, generator = build_loader(directory), torch.Generator().manual_seed(0)
    config = loader.checkpoint.config
    sizes = {name: size for name, (size, _) in list_projections(config).items()} | {"lm_head": config.hidden_size}
    smoothing = {name: 0.7 + 0.7 * torch.rand(size, generator=generator) for name, size in sizes.items()}
    limits = replace(loader.plan_limits(arithmetic), **{"step_tokens": 64, "step_sequences": 16} | limits)
    return loader.build_runner(arithmetic, smoothing, limits)


def draw_token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(4, 300, count).tolist()
