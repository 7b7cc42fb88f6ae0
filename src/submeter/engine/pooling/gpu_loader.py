"""Loads an embedding model onto a GPU: selects its precision, and sizes its steps to the memory budget."""

import gc
from pathlib import Path

import numpy as np
import torch

from submeter.core.requests import EmbeddingRequest
from submeter.core.worker import WorkerSpec
from submeter.engine.gpu.memory import limit_gpu_memory, report_out_of_memory
from submeter.engine.pooling.config import MAX_TEXT_TOKENS, PoolingConfig
from submeter.engine.pooling.request_processor import EmbeddingRequestProcessor
from submeter.engine.pooling.torch_encoder import TorchEncoder

MAX_STEP_TOKENS = 16_384
MAX_STEP_TEXTS = 512
MAX_RELATIVE_ERROR = 0.03
"""Of any probe text's embedding in bfloat16, against float32. It implies a cosine similarity above 0.9995."""
_PROBE_TEXTS = [
    "Yes",
    "The room was quiet, but breakfast arrived cold and an hour late.",
    "def add(a: int, b: int) -> int:\n    return a + b",
    '{"order": 18342, "total": 59.90, "paid": true}',
    "Où se trouve la gare ? Der Zug fährt um acht Uhr ab. 東京は今日も雨です。Спасибо!",
    " ".join(f"In {1900 + index}, the river rose by {index * 37 % 100} cm." for index in range(60)),
]


def load_gpu_encoder(
    spec: WorkerSpec, directory: Path, config: PoolingConfig, processor: EmbeddingRequestProcessor, device_name: str
) -> TorchEncoder:
    with report_out_of_memory(device_name):
        usable_bytes = limit_gpu_memory(device_name, spec.gpu_memory_gb)
        if spec.precision == "exact" or not torch.cuda.is_bf16_supported(including_emulation=False):
            encoder = TorchEncoder(directory, config, device_name, torch.float32)
        else:
            encoder = load_checked_encoder(directory, config, processor, device_name)
        encoder.step_tokens = compute_step_tokens(config, usable_bytes - encoder.weight_bytes)
        encoder.step_texts = MAX_STEP_TEXTS
        # The largest forward pass runs now, so that too small a budget fails the start and not a request.
        encoder.embed_texts([[0] * processor.max_tokens] * (encoder.step_tokens // processor.max_tokens))
    return encoder


def load_checked_encoder(
    directory: Path, config: PoolingConfig, processor: EmbeddingRequestProcessor, device_name: str
) -> TorchEncoder:
    """Returns the model in bfloat16 if that agrees with float32, and otherwise in float32.

    The reference runs on the CPU, so the float32 weights need not fit on the device.
    """
    texts = processor.tokenize_inputs(EmbeddingRequest(model="", input=list(_PROBE_TEXTS), truncate="END"))
    expected = TorchEncoder(directory, config, "cpu", torch.float32).embed_texts(texts)
    encoder = TorchEncoder(directory, config, device_name, torch.bfloat16)
    errors = np.linalg.norm(encoder.embed_texts(texts) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if errors.max() <= MAX_RELATIVE_ERROR:
        return encoder
    del encoder
    gc.collect()  # Frees the device's memory for the float32 weights.
    encoder = TorchEncoder(directory, config, device_name, torch.float32)
    encoder.fallback_reason = (
        f"In bfloat16, an embedding differs from float32 by {errors.max():.1%}, and the limit is "
        f"{MAX_RELATIVE_ERROR:.0%}."
    )
    return encoder


def compute_step_tokens(config: PoolingConfig, free_bytes: int) -> int:
    """Allows for one layer's float32 activations, including the scores of a model that does not use SDPA."""
    head_count = config.hf_config.get("num_attention_heads") or config.hidden_size // 64
    bytes_per_token = 4 * (32 * config.hidden_size + 4 * head_count * config.max_tokens)
    return min(max(free_bytes // bytes_per_token, MAX_TEXT_TOKENS), MAX_STEP_TOKENS)
