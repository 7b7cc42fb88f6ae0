import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from submeter.core.errors import InvalidRequest
from submeter.engine.adapters import peft_config
from submeter.engine.adapters.peft_loader import load_adapter
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.models.config import ModelConfig
from tests.support.adapters import random_adapter
from tests.support.models import tiny_model
from tests.support.runners import BACKENDS, TOKEN_IDS, compute_mean_kl, load_eager_runner, make_sequence

pytestmark = pytest.mark.xdist_group("kernels")

ALPHA_PATTERN = {"layers.1.mlp.up_proj": 64, "up_proj": 2, r"^model\.layers\.0\..*[qk]_proj": 40}
ADAPTER_SETTINGS = [
    ("lora", {}),
    ("t-few", {}),
    ("lora", {"r": 3, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]}),
    ("lora", {"alpha_pattern": ALPHA_PATTERN, "rank_pattern": {"k_proj": 4}}),
]


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
@pytest.mark.parametrize("backend", [*BACKENDS, "int8"])
def test_each_sequence_of_a_mixed_batch_matches_peft_run_alone(tmp_path, cache_dir, family, backend):
    base_model = tiny_model(tmp_path, family)
    options = {} if backend == "int8" else {"backend": backend, "precision": "exact"}
    runner = load_eager_runner(tmp_path, cache_dir, **options)
    references, adapters = [base_model], [None]
    for seed, (method, settings) in enumerate(ADAPTER_SETTINGS):
        references.append(random_adapter(base_model, tmp_path / str(seed), method, seed, **settings))
        adapters.append(runner.prepare_adapter(load_adapter(tmp_path / str(seed), runner.backend.config)))
    token_ids = TOKEN_IDS[0][:40]
    token_counts = {make_sequence(token_ids, [index], adapter): 30 + index for index, adapter in enumerate(adapters)}
    assert not len(runner.compute_logits(ForwardBatch.from_sequences(token_counts)))
    for sequence, token_count in token_counts.items():
        sequence.computed_count = token_count
    actual = runner.compute_logits(ForwardBatch.from_sequences({s: s.pending_count for s in token_counts}))
    expected = np.array([model(torch.tensor([token_ids])).logits[0, -1] for model in references])
    assert min(compute_mean_kl(expected[0], other) for other in expected[1:]) > 0.01
    if backend == "int8":
        assert compute_mean_kl(expected, actual) < 0.001
    else:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("corrupt", "settings", "message"),
    [
        (
            lambda tensors: {name.replace("layers", "blocks"): t for name, t in tensors.items()},
            {},
            "matches no projection",
        ),
        (lambda tensors: {name.replace(".1.", ".2."): t for name, t in tensors.items()}, {}, "matches no projection"),
        (lambda tensors: {name: t for name, t in tensors.items() if "lora_A" in name}, {}, "cannot be applied"),
        (lambda tensors: {name: t.T.contiguous() for name, t in tensors.items()}, {}, "cannot be applied"),
        (lambda tensors: {name: t / 0 for name, t in tensors.items()}, {}, "NaN"),
        (lambda _: {}, {}, "no tensors"),
        (dict, {"use_dora": True}, "use_dora"),
        *(
            (dict, {"init_lora_weights": name}, f"{name}` is not an initialization")
            for name in ("pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga", "unknown")
        ),
        (dict, {"modules_to_save": ["lm_head"]}, "modules_to_save.* replaces whole modules"),
        (lambda tensors: tensors | {"base_model.model.lm_head.weight": torch.ones(1)}, {}, "changes .* `lm_head`"),
        (dict, {"alpha_pattern": {"(": 1}}, "not a valid regular expression"),
        (dict, {"alpha_pattern": {"(a{999}){999}": 1}}, "repetition"),
        (dict, {"alpha_pattern": {"q_proj": "1"}}, "keys to numbers"),
        (dict, {"peft_type": "PREFIX_TUNING"}, "peft_type"),
    ],
)
def test_an_adapter_that_would_not_be_fully_applied_is_refused(tmp_path, corrupt, settings, message):
    random_adapter(tiny_model(tmp_path), directory := tmp_path / "adapter", "lora")
    weights_path, config_path = directory / "adapter_model.safetensors", directory / "adapter_config.json"
    save_file(corrupt({name: tensor.clone() for name, tensor in load_file(weights_path).items()}), weights_path)
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    with pytest.raises(InvalidRequest, match=message):
        load_adapter(directory, ModelConfig.from_directory(tmp_path))


@pytest.mark.filterwarnings("ignore:.*eva.*:UserWarning")
@pytest.mark.parametrize("initialization", [False, "Gaussian", "eva", "orthogonal", "mica", "nora"])
def test_each_allowed_initialization_matches_peft(tmp_path, cache_dir, initialization):
    base_model, directory = tiny_model(tmp_path), tmp_path / "adapter"
    random_adapter(base_model, directory, "lora", init_lora_weights=initialization)
    weights_path = directory / "adapter_model.safetensors"
    save_file({name: 0.05 * torch.randn_like(t) for name, t in load_file(weights_path).items()}, weights_path)
    reference = peft.PeftModel.from_pretrained(base_model, directory).requires_grad_(False)
    runner, token_ids = load_eager_runner(tmp_path, cache_dir, "cpu"), TOKEN_IDS[0][:40]
    sequence = make_sequence(token_ids, [0], runner.prepare_adapter(load_adapter(directory, runner.backend.config)))
    actual = runner.compute_logits(ForwardBatch.from_sequences({sequence: 40}))
    np.testing.assert_allclose(actual, reference(torch.tensor([token_ids])).logits[:, -1], atol=1e-4)


def test_an_alpha_pattern_that_backtracks_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(peft_config, "_PATTERN_TIMEOUT_S", 0.2)
    with pytest.raises(InvalidRequest, match="or is too slow"):
        peft_config.resolve_lora_alphas(
            {"alpha_pattern": {"(.|.)" * 30 + r"\d": 1}}, ["model.layers.0.self_attn.q_proj"]
        )


def test_the_alpha_pattern_timeout_applies_to_plain_keys(monkeypatch):
    monkeypatch.setattr(peft_config, "_PATTERN_TIMEOUT_S", 0)
    with pytest.raises(InvalidRequest, match="too slow"):
        peft_config.resolve_lora_alphas({"alpha_pattern": {"q_proj": 1}}, ["model.layers.0.self_attn.q_proj"])
