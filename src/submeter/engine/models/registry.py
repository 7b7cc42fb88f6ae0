"""The supported architectures: each one's configuration rules, weight names and forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from submeter.engine.models import llama
from submeter.engine.models.ops import Activations, StepOps

HfConfig = dict[str, Any]
"""The contents of `config.json`."""

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_ATTENTION = (*_QKV, "self_attn.o_proj")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_LLAMA_LAYER_MODULES = {
    "attention_norm": ("input_layernorm",),
    "qkv_proj": _QKV,
    "o_proj": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "down_proj": ("mlp.down_proj",),
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_types: tuple[str, ...]
    """The accepted values of `model_type`. The first is the family's name."""
    compute_logits: Callable[[StepOps, int], Activations]
    layer_modules: Mapping[str, tuple[str, ...]]
    """For each of a layer's weights, the checkpoint modules that it concatenates, since they read the same input."""
    get_sliding_layers: Callable[[HfConfig], list[bool]]
    """For each layer, whether `sliding_window` applies to it."""
    biased_modules: tuple[str, ...] = ()
    """The modules that always have a bias."""
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each boolean key of `config.json`, the modules that have a bias when it is set."""
    default_head_dim: int | None = None
    """None stands for `hidden_size / num_attention_heads`."""


def _get_llama_sliding_layers(config: HfConfig) -> list[bool]:
    return [False] * int(config["num_hidden_layers"])


def _get_mistral_sliding_layers(config: HfConfig) -> list[bool]:
    return _read_layer_types(config) or [True] * int(config["num_hidden_layers"])


def _get_qwen_sliding_layers(config: HfConfig) -> list[bool]:
    if not config.get("use_sliding_window"):
        return _get_llama_sliding_layers(config)
    first_sliding_layer = config.get("max_window_layers", 28)
    return _read_layer_types(config) or [layer >= first_sliding_layer for layer in range(config["num_hidden_layers"])]


def _read_layer_types(config: HfConfig) -> list[bool]:
    return [layer_type == "sliding_attention" for layer_type in config.get("layer_types") or ()]


_MISTRAL = Architecture(
    model_types=("mistral", "ministral"),
    compute_logits=llama.compute_logits,
    layer_modules=_LLAMA_LAYER_MODULES,
    get_sliding_layers=_get_mistral_sliding_layers,
)
ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(
        model_types=("llama",),
        compute_logits=llama.compute_logits,
        layer_modules=_LLAMA_LAYER_MODULES,
        get_sliding_layers=_get_llama_sliding_layers,
        bias_flags={"attention_bias": _ATTENTION, "mlp_bias": _MLP},
    ),
    "MistralForCausalLM": _MISTRAL,
    "MinistralForCausalLM": _MISTRAL,  # The name under which transformers saves a Mistral that has `layer_types`.
    "Qwen2ForCausalLM": Architecture(
        model_types=("qwen2",),
        compute_logits=llama.compute_logits,
        layer_modules=_LLAMA_LAYER_MODULES,
        get_sliding_layers=_get_qwen_sliding_layers,
        biased_modules=_QKV,
    ),
    "Qwen3ForCausalLM": Architecture(
        model_types=("qwen3",),
        compute_logits=llama.compute_logits,
        layer_modules=_LLAMA_LAYER_MODULES | {"qk_norm": ("self_attn.q_norm", "self_attn.k_norm")},
        get_sliding_layers=_get_qwen_sliding_layers,
        bias_flags={"attention_bias": _ATTENTION},
        default_head_dim=128,
    ),
}
