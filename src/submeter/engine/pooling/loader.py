"""Loads an embedding model onto the best available device."""

from pathlib import Path

from submeter.core.worker import WorkerSpec
from submeter.engine.cpu.kernel_cache import configure_kernel_cache
from submeter.engine.hardware import choose_device, supports_cpu_kernels
from submeter.engine.models.files import find_weight_files
from submeter.engine.pooling.config import PoolingConfig
from submeter.engine.pooling.encoder import Encoder
from submeter.engine.pooling.request_processor import EmbeddingRequestProcessor


def load_encoder(
    spec: WorkerSpec, directory: Path, config: PoolingConfig, processor: EmbeddingRequestProcessor
) -> Encoder:
    device_name = choose_device(spec.device)
    find_weight_files(directory)  # Refuses a model that has only pickled weights.
    if device_name.startswith("cuda"):
        from submeter.engine.pooling.gpu_loader import load_gpu_encoder

        return load_gpu_encoder(spec, directory, config, processor, device_name)
    encoder: Encoder
    if config.is_standard_bert and supports_cpu_kernels(device_name):
        cache_dir = configure_kernel_cache(spec.cache_dir)
        from submeter.engine.cpu.encoder import KernelEncoder

        encoder = KernelEncoder(directory, config, cache_dir, exact=spec.precision != "auto")
    else:
        import torch

        from submeter.engine.pooling.torch_encoder import TorchEncoder

        encoder = TorchEncoder(directory, config, device_name, torch.float32)
    encoder.embed_texts([[0]])  # Compiles or loads the kernels.
    return encoder
