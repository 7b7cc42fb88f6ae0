import json

import pytest
import transformers

from submeter.core.errors import InvalidRequest
from submeter.engine.__main__ import describe_model
from submeter.engine.models.checkpoint import Checkpoint
from submeter.engine.models.config import ModelConfig
from submeter.engine.models.files import METADATA_PATTERNS, resolve_model_directory
from submeter.engine.models.registry import ARCHITECTURES
from tests.engine.adapters.test_adapter_files import MODEL_CONFIG
from tests.support.site import SMOL


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[" * 100_000, "Cannot read"),
        ("[]", "not a JSON object"),
        *(
            (json.dumps(MODEL_CONFIG | {name: size}), f"`{name}` must be from 1 to")
            for name, size in {"num_hidden_layers": 10**7, "num_attention_heads": 0, "hidden_size": "8"}.items()
        ),
    ],
    ids=lambda text: text[:20],
)
def test_an_invalid_config_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(InvalidRequest, match=message):
        describe_model("chat", str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Code"}}, "auto_map"),
        ({"attention_multiplier": 0.1}, "attention_multiplier"),
        ({"use_rope": False}, "use_rope"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"model_type": "granite"}, "model_type: granite"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [4, 4, 4]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks 'low_freq_factor'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "one entry for each layer"),
        ({"num_hidden_layers": 1}, "the tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 64}, "config.json implies"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, settings, message):
    with pytest.raises(InvalidRequest, match=message):
        Checkpoint(tiny, ModelConfig.from_dict(json.loads((tiny / "config.json").read_text()) | settings))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_key_that_transformers_writes_is_accepted(name):
    config = getattr(transformers, name.replace("ForCausalLM", "Config"))(architectures=[name])
    assert ModelConfig.from_dict(config.to_dict()).num_layers == config.num_hidden_layers


def test_smollm2s_own_keys_are_accepted():
    assert (
        ModelConfig.from_directory(resolve_model_directory(SMOL, METADATA_PATTERNS)).count_parameters() == 134_515_008
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"_name_or_path": "a/b", "pretraining_tp": 1, "torch_dtype": "float16", "max_sequence_length": 4096},
        {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"kv_cache_dtype": {}}},
        {"unsloth_fixed": True, "unsloth_version": "2025.1", "_attn_implementation_autoset": True},
        {"use_mrope": False, "seq_length": 32768, "sliding_window": None, "quantization_config": None},
        {"do_sample": False, "top_k": 50, "max_length": 20, "pruned_heads": {}, "output_attentions": False},
    ],
)
def test_metadata_does_not_change_the_config(settings):
    assert ModelConfig.from_dict(MODEL_CONFIG | settings) == ModelConfig.from_dict(MODEL_CONFIG)
