"""Validates `config.json` against an allow-list, since an unknown key may change what the model computes."""

import re
from typing import Any

from submeter.core.errors import InvalidRequest
from submeter.engine.errors import UnsupportedModel
from submeter.engine.models.registry import ARCHITECTURES, Architecture, HfConfig

_MAX_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"), 4096),
    **dict.fromkeys(("hidden_size", "intermediate_size"), 2**20),
    **dict.fromkeys(("vocab_size", "max_position_embeddings"), 2**25),
}
# Where a family does not read one of these, transformers ignores it too.
_IMPLEMENTED_KEYS = {
    *_MAX_SIZES,
    *("architectures", "model_type", "rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}
# Keys that would change the arithmetic, with the values under which they do not.
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "pruned_heads": ({},),
    **dict.fromkeys(("rope_interleaved", "use_mrope", "use_bidirectional_attention", "bias"), (False,)),
    **dict.fromkeys(("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder"), (False,)),
}
_IGNORED_KEYS = re.compile(
    r"""(?x)
    # Metadata, and the settings of other runtimes.
    _.* | .*_version | unsloth_.* | transformers\.js_config | is_llama_config | name | model_name | (torch_)?dtype
    | tokenizer_class | (tokenizer_)?padding_side | use_cache | attn_implementation | use_flash_attention(_2)?
    | torchscript | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | is_decoder | return_dict | output_.*
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    # Training.
    | .*dropout | .*_pdrop | initializer_range | pretraining_tp | gradient_checkpointing
    | (max_)?seq(uence)?_len(gth)? | (model|tokenizer_model)_max_length
    # Token ids and the generation defaults that older versions of transformers stored here.
    | .*_token_id | (max|min)_length | do_sample | temperature | top_[kp] | typical_p | early_stopping | prefix
    | num_(beams|beam_groups|return_sequences) | (diversity|length|repetition)_penalty | bad_words_ids
    | (encoder_)?no_repeat_ngram_size | (begin_)?suppress_tokens | remove_invalid_values | return_dict_in_generate
    | exponential_decay_length_penalty | cache_implementation
    """
)
_ROPE_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def validate_config(config: HfConfig) -> Architecture:
    """Returns the architecture that `config` names. A key whose value is null counts as absent."""
    if not isinstance(config, dict):
        raise InvalidRequest("The model's config.json is not a JSON object. Download it again.")
    name = (config.get("architectures") or [config.get("model_type")])[0]
    if (architecture := ARCHITECTURES.get(name)) is None:
        raise UnsupportedModel(f"the architecture {name} (it runs {', '.join(ARCHITECTURES)}, and `kind: embedding`)")
    if (model_type := config.get("model_type")) not in (None, *architecture.model_types):
        raise _build_key_error("model_type", model_type)  # transformers selects the model's class by this key.
    for key, limit in _MAX_SIZES.items():
        if (size := config.get(key)) is not None and not (isinstance(size, int) and 0 < size <= limit):
            raise InvalidRequest(f"In the model's config.json, `{key}` must be from 1 to {limit:,}. Correct it.")
    for key, value in config.items():
        if key not in _IMPLEMENTED_KEYS and not _IGNORED_KEYS.fullmatch(key):
            _require_supported_value(key, value)
    if (layer_types := config.get("layer_types")) is not None:
        if not isinstance(layer_types, list) or len(layer_types) != config.get("num_hidden_layers"):
            raise InvalidRequest("In the model's config.json, `layer_types` must have one entry for each layer.")
        for layer_type in layer_types:
            if layer_type not in ("full_attention", "sliding_attention"):
                raise _build_key_error("layer_types", layer_type)
    return architecture


def read_rope_parameters(config: HfConfig) -> dict[str, Any]:
    """Returns `rope_type`, `rope_theta` and the type's own parameters, from the old or the new keys."""
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (rope_type := rope.setdefault("rope_type", rope.pop("type", "default"))) not in _ROPE_KEYS_BY_TYPE:
        raise _build_key_error("rope_type", rope_type)
    keys = ("rope_type", "rope_theta", *_ROPE_KEYS_BY_TYPE[rope_type])
    for key in rope.keys() - keys:
        _require_supported_value(key, rope[key])
    return {key: rope[key] for key in keys}


def _require_supported_value(key: str, value: object) -> None:
    if value is not None and value not in _SUPPORTED_VALUES.get(key, ()):
        raise _build_key_error(key, value)


def _build_key_error(key: str, value: object) -> UnsupportedModel:
    return UnsupportedModel(f"`{key[:100]}: {str(value)[:200]}` in config.json")
