"""The server estimates a budget without the engine's code. The engine must be able to start in it."""

import json
from types import SimpleNamespace

import msgspec
import pytest
import torch

from submeter.core.records import Facts, Model
from submeter.core.worker import WorkerSpec
from submeter.engine.__main__ import describe_model
from submeter.engine.gpu.loader import RunnerLoader
from submeter.engine.gpu.memory import CONTEXT_BYTES, GIB
from submeter.engine.gpu.weights import Arithmetic
from submeter.engine.models.config import ModelConfig
from submeter.runtime.gpus.estimates import build_gpu_request
from submeter.runtime.gpus.resources import GpuLease

KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
SIZES = {
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, 64),
    "Qwen3-0.6B": (151936, 1024, 3072, 28, 16, 8, 128),
    "Qwen2.5-1.5B": (151936, 1536, 8960, 28, 12, 2, 128),
    "Qwen3-4B": (151936, 2560, 9728, 36, 32, 8, 128),
    "Qwen2.5-7B": (152064, 3584, 18944, 28, 28, 4, 128),
    "Llama-2-13B": (32000, 5120, 13824, 40, 40, 40, 128),
    "Llama-3.1-70B": (128256, 8192, 28672, 80, 64, 8, 128),
}


@pytest.mark.parametrize("name", SIZES)
def test_the_engine_starts_in_the_estimated_budgets(tmp_path, name):
    hf_config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 131_072}
    hf_config |= dict(zip(KEYS.split(), SIZES[name], strict=True)) | {"tie_word_embeddings": "13B" not in name}
    (tmp_path / "config.json").write_text(json.dumps(hf_config))
    facts = Facts(**msgspec.structs.asdict(describe_model("chat", str(tmp_path))))
    request = build_gpu_request(
        Model(id="id", created_at=0, name="model", source=str(tmp_path), facts=facts), None, GpuLease()
    )
    spec = WorkerSpec(source=str(tmp_path), revision=None, secret="", cache_dir="")
    checkpoint = SimpleNamespace(config=ModelConfig.from_directory(tmp_path))
    for budget_gb, dtype in ((request.minimum_gb, torch.int8), (request.sufficient_gb, torch.bfloat16)):
        loader = RunnerLoader(spec, checkpoint, None, None, None, int(budget_gb * GIB) - CONTEXT_BYTES, tmp_path)
        assert loader.plan_limits(Arithmetic(dtype, dtype, torch.bfloat16)).context_tokens >= 4096
