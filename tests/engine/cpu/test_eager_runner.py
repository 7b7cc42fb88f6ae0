import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from submeter.engine.adapters.peft_loader import AdapterModule, AdapterWeights
from submeter.engine.core.model_runner import StepPreempted
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.files import MODEL_PATTERNS, resolve_model_directory
from tests.support.models import tiny_model
from tests.support.runners import (
    BACKENDS,
    TOKEN_IDS,
    compute_all_logits,
    compute_mean_kl,
    load_eager_runner,
    make_sequence,
)
from tests.support.site import SMOL

pytestmark = pytest.mark.xdist_group("kernels")

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LAYER_TYPES = ["full_attention", "sliding_attention"]
VARIANTS = {
    "llama": ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64, "rope_theta": 5e4}}),
    "linear-rope": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "dtype": torch.float16}),
    "mistral": ("Mistral", {"sliding_window": 70, "num_key_value_heads": 4, "dtype": torch.bfloat16}),
    "ministral": ("Ministral", {"sliding_window": 20, "layer_types": LAYER_TYPES, "head_dim": 24}),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 80, "num_attention_heads": 7, "num_key_value_heads": 1}),
}


def write_variant(directory, variant):
    """Returns the logits of transformers."""
    family, settings = VARIANTS[variant]
    return tiny_model(directory, family, **settings)(torch.tensor(TOKEN_IDS)).logits


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_exact_precision_equals_transformers(tmp_path, cache_dir, variant, backend):
    expected = write_variant(tmp_path, variant)
    runner = load_eager_runner(tmp_path, cache_dir, backend, precision="exact")
    np.testing.assert_allclose(compute_all_logits(runner, TOKEN_IDS, [63, 64, 65, 67, 150]), expected, atol=2e-4)


def test_a_mistral_config_with_layer_types_equals_transformers(tmp_path, cache_dir):
    write_variant(tmp_path, "ministral")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)(torch.tensor(TOKEN_IDS)).logits
    runner = load_eager_runner(tmp_path, cache_dir, "cpu")
    np.testing.assert_allclose(compute_all_logits(runner, TOKEN_IDS), expected, atol=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_int8_is_close_and_independent_of_the_batch(tmp_path, cache_dir, variant):
    expected = write_variant(tmp_path, variant)
    runner = load_eager_runner(tmp_path, cache_dir)
    batched = compute_all_logits(runner, TOKEN_IDS, [5, 130, 131])
    assert compute_mean_kl(expected, batched) < 1e-3
    np.testing.assert_array_equal(compute_all_logits(runner, TOKEN_IDS[:1])[0], batched[0])


@pytest.mark.parametrize(("precision", "expected"), [("auto", "int8"), ("bfloat16", "float32"), ("exact", "float32")])
def test_the_precision_in_use_is_reported(tiny, cache_dir, precision, expected):
    runner = load_eager_runner(tiny, cache_dir, precision=precision)
    assert (runner.precision, runner.fallback_reason) == (expected, "")


@pytest.mark.parametrize("precision", ["auto", "exact"])
def test_an_overflow_does_not_affect_the_next_user_of_its_blocks(tiny, cache_dir, precision):
    runner, prompts = load_eager_runner(tiny, cache_dir, precision=precision), [TOKEN_IDS[0][:71]]
    expected = compute_all_logits(runner, prompts, [5])
    module = AdapterModule(0, gains=np.full(runner.backend.config.hidden_size, np.inf, np.float32))
    adapter = runner.prepare_adapter(AdapterWeights("t-few", {"0.o_proj": [module]}))
    with np.errstate(all="ignore"):
        runner.compute_logits(ForwardBatch.from_sequences({make_sequence(TOKEN_IDS[1], [15, 13, 11, 9], adapter): 200}))
    np.testing.assert_array_equal(compute_all_logits(runner, prompts, [5]), expected)


def test_a_step_can_be_preempted_between_layers(tiny, cache_dir):
    runner, batch = load_eager_runner(tiny, cache_dir), ForwardBatch.from_sequences({make_sequence([5, 6], [0]): 2})
    with pytest.raises(StepPreempted):
        runner.compute_logits(batch, iter([False, True]).__next__)


def test_another_versions_cache_is_removed_after_its_retention(tiny, cache_dir):
    expired, recent = (Path(tempfile.mkdtemp(prefix="cpu-", dir=cache_dir)) for _ in range(2))
    os.utime(expired, (0, 0))
    load_eager_runner(tiny, cache_dir)
    assert (expired.exists(), recent.exists()) == (False, True)
    recent.rmdir()


def test_a_start_from_prepared_weights_does_not_import_torch(tiny, cache_dir):
    load_eager_runner(tiny, cache_dir)
    script = f"""
import sys
from submeter.core.worker import WorkerSpec
from submeter.engine.server.generation_service import load_generation_service
assert "numba" not in sys.modules
spec = WorkerSpec(source={str(tiny)!r}, revision=None, secret="", cache_dir={str(cache_dir)!r}, device="cpu")
load_generation_service(spec)
assert not {{"torch", "pydantic"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_real_model_keeps_its_fidelity(cache_dir, pytestconfig):
    tokenizer = Tokenizer(resolve_model_directory(SMOL, MODEL_PATTERNS))
    token_ids = tokenizer.encode((pytestconfig.rootpath / "LICENSE").read_text(), rendered=True)[:400]
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    actual = compute_all_logits(load_eager_runner(SMOL, cache_dir), [token_ids], [256])
    assert compute_mean_kl(reference(torch.tensor([token_ids])).logits, actual) < 0.01
