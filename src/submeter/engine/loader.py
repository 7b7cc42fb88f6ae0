"""Loads a decoder onto the best available device, with a key/value cache that fits."""

from functools import partial
from pathlib import Path

import numpy as np

from submeter.core.errors import InvalidRequest
from submeter.core.worker import CACHE_TOKENS_PER_REQUEST, WorkerSpec
from submeter.engine.adapters.peft_loader import AdapterModule, AdapterWeights
from submeter.engine.core.block_pool import BLOCK_SIZE, count_blocks
from submeter.engine.core.model_runner import ModelRunner, RunnerLimits
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.core_allocator import CoreAllocator
from submeter.engine.cpu.eager_runner import EagerBackend, EagerRunner
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.cpu.kernel_cache import configure_kernel_cache
from submeter.engine.hardware import choose_device, get_memory_bytes, supports_cpu_kernels
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.checkpoint import Checkpoint
from submeter.engine.models.config import ModelConfig
from submeter.engine.models.files import MODEL_PATTERNS, resolve_model_directory

_STEP_TOKENS = 256
"""One budget for prefill and decode: it bounds how long a prompt can stall the other sequences."""


def load_checkpoint(spec: WorkerSpec) -> Checkpoint:
    directory = resolve_model_directory(spec.source, MODEL_PATTERNS, spec.revision)
    return Checkpoint(directory, ModelConfig.from_directory(directory))


def load_runner(spec: WorkerSpec, checkpoint: Checkpoint, tokenizer: Tokenizer) -> ModelRunner:
    device_name = choose_device(spec.device)
    load_fallback = partial(load_torch_runner, spec, checkpoint, device_name)
    if device_name.startswith("cuda"):
        from submeter.engine.gpu.loader import load_gpu_runner

        return load_gpu_runner(spec, checkpoint, tokenizer, device_name, load_fallback)
    memory_bytes = get_memory_bytes(device_name, spec.memory_gb)
    if supports_cpu_kernels(device_name):
        return _load_kernel_runner(spec, checkpoint, memory_bytes)
    fallback_reason = "The CPU lacks AVX2, F16C or FMA, so the model runs on plain torch." * (device_name == "cpu")
    return load_fallback(memory_bytes, fallback_reason)


def load_torch_runner(
    spec: WorkerSpec, checkpoint: Checkpoint, device_name: str, memory_bytes: int, fallback_reason: str = ""
) -> EagerRunner:
    import torch

    from submeter.engine.gpu.torch_ops import TorchBackend

    dtype = torch.float32 if spec.precision == "exact" or device_name == "cpu" else torch.bfloat16
    limits = _compute_limits(spec, checkpoint.config, device_name, memory_bytes, dtype.itemsize)
    weights = {name: tensor.to(device_name, dtype) for name, tensor in checkpoint.items()}
    backend = TorchBackend(checkpoint.config, weights, limits.block_count, dtype, device_name)
    return _start_runner(spec, backend, limits, fallback_reason)


def _load_kernel_runner(spec: WorkerSpec, checkpoint: Checkpoint, memory_bytes: int) -> EagerRunner:
    cache_dir = configure_kernel_cache(spec.cache_dir)
    from submeter.engine.cpu.kernel_ops import KernelBackend

    exact = spec.precision != "auto"  # The kernels have no bfloat16 arithmetic.
    limits = _compute_limits(spec, checkpoint.config, "cpu", memory_bytes, 4 if exact else 2)
    return _start_runner(spec, KernelBackend(checkpoint, limits.block_count, cache_dir, exact=exact), limits)


def _start_runner(
    spec: WorkerSpec, backend: EagerBackend, limits: RunnerLimits, fallback_reason: str = ""
) -> EagerRunner:
    """Runs one token with an identity adapter, which compiles or loads every kernel."""
    runner = EagerRunner(backend, limits, CoreAllocator(Path(spec.cache_dir)), fallback_reason)
    identity = AdapterModule(0, gains=np.ones(backend.config.hidden_size, np.float32))
    sequence = Sequence([0], adapter=runner.prepare_adapter(AdapterWeights("t-few", {"0.o_proj": [identity]})))
    sequence.block_ids = [0]
    runner.compute_logits(ForwardBatch.from_sequences({sequence: 1}))
    return runner


def _compute_limits(
    spec: WorkerSpec, config: ModelConfig, device_name: str, memory_bytes: int, element_bytes: int
) -> RunnerLimits:
    concurrency, step_tokens = (64, 8 * _STEP_TOKENS) if device_name.startswith("cuda") else (16, _STEP_TOKENS)
    context_tokens = min(spec.context_tokens or config.context_tokens, config.context_tokens)
    token_bytes = config.num_layers * 2 * config.num_kv_heads * config.head_dim * element_bytes
    max_cache_tokens = _compute_cache_budget(config, device_name, memory_bytes, element_bytes) // token_bytes
    default_cache_tokens = min(max(context_tokens, concurrency * CACHE_TOKENS_PER_REQUEST), max_cache_tokens)
    block_count = count_blocks(spec.kv_cache_tokens or default_cache_tokens)
    return RunnerLimits(
        block_count=block_count,
        context_tokens=min(context_tokens, block_count * BLOCK_SIZE),
        step_tokens=step_tokens,
        step_sequences=step_tokens,
        adapter_pages=step_tokens,  # An adapter takes one page, so every sequence may have its own.
        concurrency=concurrency,
    )


def _compute_cache_budget(config: ModelConfig, device_name: str, memory_bytes: int, element_bytes: int) -> int:
    """Returns a quarter of main memory, or the GPU memory that the weights and a step's activations leave."""
    if not device_name.startswith("cuda"):
        return memory_bytes // 4
    weight_bytes = config.count_parameters() * element_bytes
    if (cache_bytes := int(0.85 * (memory_bytes - weight_bytes)) - 2**30) <= 0:
        raise InvalidRequest(
            f"The weights need {weight_bytes / 2**30:.1f} GiB, which leaves no room for a cache in the "
            f"{memory_bytes / 2**30:.1f} GiB of GPU memory that this replica can use. Raise `gpu_memory_gb`, or use a "
            "larger GPU.",
            code="out_of_gpu_memory",
        )
    return cache_bytes
