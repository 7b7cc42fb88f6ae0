"""The kernels against transformers and PEFT, on tiny random models."""

import numpy as np
import pytest
import torch

from submeter.engine.adapters.peft_loader import AdapterModule, AdapterWeights, load_adapter
from submeter.engine.core.model_runner import ScheduledBatch
from submeter.engine.core.sequence import Sequence
from submeter.engine.gpu.load_check import compute_divergences
from tests.gpu.support import ARITHMETICS, HAS_GPU, build_runner, draw_token_ids, ignore_interpreter_warnings
from tests.support.adapters import random_adapter
from tests.support.models import tiny_model

pytestmark = ignore_interpreter_warnings

LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "Llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA_3_ROPE | {"original_max_position_embeddings": 64, "rope_theta": 5e4},
    },
    "Mistral": {"sliding_window": 5, "num_key_value_heads": 4},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1, "num_hidden_layers": 2},
    "Qwen3": {"head_dim": 80, "num_attention_heads": 7, "num_key_value_heads": 1},
}
ADAPTERS = [
    ("lora", {}),
    ("t-few", {}),
    ("lora", {"r": 20, "use_rslora": True, "lora_alpha": 8, "target_modules": ["v_proj", "up_proj"]}),
]
CASES = [*((family, "int8") for family in FAMILIES), ("Qwen3", "half"), ("Mistral", "int8-weights")]
MAX_DIVERGENCES = {"int8": 3e-3, "int8-weights": 3e-3, "half": 5e-4 if HAS_GPU else 1e-5}


def build_sequence(token_ids, computed_count, block_ids, adapter=None):
    sequence = Sequence(token_ids, adapter=adapter)
    sequence.computed_count, sequence.block_ids = computed_count, block_ids
    return sequence


def run_step(runner, token_counts):
    all_logits = runner.compute_all_logits(token_counts)
    for sequence, token_count in token_counts.items():
        sequence.computed_count += token_count
    return dict(zip(token_counts, (logits.cpu() for logits in all_logits), strict=True))


@pytest.mark.parametrize(("family", "arithmetic"), CASES)
def test_mixed_steps_equal_transformers(tmp_path, family, arithmetic):
    base_model = tiny_model(tmp_path, family, **{"num_hidden_layers": 2 if HAS_GPU else 1} | FAMILIES[family])
    runner = build_runner(tmp_path, ARITHMETICS[arithmetic])
    token_ids = draw_token_ids(72)
    first = build_sequence(token_ids, 0, [5, 2])
    references = {first: base_model}
    for seed, (method, settings) in enumerate(ADAPTERS):
        model = random_adapter(base_model, tmp_path / str(seed), method, seed, **settings)
        adapter = runner.prepare_adapter(load_adapter(tmp_path / str(seed), runner.config))
        references[build_sequence(draw_token_ids(12, seed + 1), 0, [7 + seed], adapter)] = model
    lora, t_few, wide_lora = list(references)[1:]
    # It reuses the first sequence's first block.
    references[second := build_sequence([*token_ids[:64], *draw_token_ids(8, seed=9)], 64, [5, 0])] = base_model
    runner.execute_model(ScheduledBatch({first: 61}, []))
    first.computed_count = 61
    steps = [
        {lora: 4, first: 5, t_few: 1, wide_lora: 5},
        {t_few: 6, second: 5, lora: 1, first: 1},
        dict.fromkeys([wide_lora, first, t_few, second], 1),
    ]
    adapter_effects = dict.fromkeys(references, 0)
    for token_counts in steps:
        for sequence, logits in run_step(runner, token_counts).items():
            inputs = torch.tensor([sequence.token_ids[: sequence.computed_count]])
            expected = references[sequence](inputs).logits[0, -len(logits) :]
            assert compute_divergences(expected, logits).max() < MAX_DIVERGENCES[arithmetic]
            base_logits = base_model(inputs).logits[0, -len(logits) :]
            adapter_effects[sequence] += compute_divergences(expected, base_logits).max()
    assert min(adapter_effects[sequence] for sequence in (lora, t_few, wide_lora)) > 0.01


@pytest.mark.parametrize("arithmetic", ["int8", "half"])
def test_an_overflow_reaches_neither_the_batch_nor_the_next_user_of_its_block(tmp_path, arithmetic):
    tiny_model(tmp_path, num_hidden_layers=1)
    runner = build_runner(tmp_path, ARITHMETICS[arithmetic])
    module = AdapterModule(144, np.full((4, 96), 100, np.float32), np.full((4, 48), 3e38, np.float32))
    faulty = runner.prepare_adapter(AdapterWeights("lora", {"0.qkv_proj": [module]}))
    victim = build_sequence(draw_token_ids(4), 0, [1])
    culprit = build_sequence(draw_token_ids(12), 0, [0], faulty)
    together = run_step(runner, {victim: 4, culprit: 12})
    successor = build_sequence(draw_token_ids(4), 0, [0])
    afterwards = torch.cat([run_step(runner, {successor: count})[successor] for count in (3, 1)])
    assert not together[culprit].isfinite().any()
    assert compute_divergences(together[victim], afterwards).max() < 1e-3


def test_an_evicted_adapter_is_uploaded_again(tmp_path):
    tiny_model(tmp_path, num_hidden_layers=1)
    runner = build_runner(tmp_path, ARITHMETICS["half"], adapter_pages=2)
    gains = [np.full(200, gain, np.float32) for gain in (0, 3, -3)]
    modules = [{"0.down_proj": [AdapterModule(0, gains=each, scales_input=True)]} for each in gains]
    adapters = [runner.prepare_adapter(AdapterWeights("t-few", each)) for each in modules]

    def compute_logits(*indexes):
        return list(run_step(runner, {build_sequence([9], 0, [i], adapters[i]): 1 for i in indexes}).values())

    (first, second), (_, third), (first_again, second_again) = (
        compute_logits(*each) for each in ((0, 1), (0, 2), (0, 1))
    )
    torch.testing.assert_close([first_again, second_again], [first, second])
    assert compute_divergences(second, third) > 0.1
