"""An embedding model's configuration, read from its sentence-transformers files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from submeter.core.errors import InvalidRequest
from submeter.engine.errors import UnsupportedModel
from submeter.engine.models.files import read_json

MAX_TEXT_TOKENS = 512
CPU_STEP_TOKENS = 512
CPU_STEP_TEXTS = 32

# Older files have a `pooling_mode_{flag}` key for each mode.
_FLAGS_BY_MODE = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    hf_config: dict[str, Any]
    max_tokens: int
    prompt_prefix: str
    lower_case: bool
    pooling_modes: tuple[str, ...]
    normalize: bool

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """A model without the sentence-transformers files gets mean pooling, as it would in that library."""
        hf_config = read_json(directory / "config.json")
        modules, transformer_config, tokenizer_config, model_config = (
            read_json(directory / f"{name}.json", required=False)
            for name in ("modules", "sentence_bert_config", "tokenizer_config", "config_sentence_transformers")
        )
        module_paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        _validate_model(hf_config, model_config, set(module_paths))
        pooling = read_json(directory / module_paths["Pooling"] / "config.json") if "Pooling" in module_paths else {}
        prompt_prefix = model_config.get("prompts", {}).get(model_config.get("default_prompt_name"), "")
        if prompt_prefix and not pooling.get("include_prompt", True):
            raise UnsupportedModel("`include_prompt: false`")
        limit = transformer_config.get("max_seq_length") or tokenizer_config.get("model_max_length") or MAX_TEXT_TOKENS
        return cls(
            hf_config=hf_config,
            max_tokens=int(min(limit, hf_config.get("max_position_embeddings", MAX_TEXT_TOKENS), MAX_TEXT_TOKENS)),
            prompt_prefix=prompt_prefix,
            lower_case=transformer_config.get("do_lower_case", False),
            pooling_modes=_read_pooling_modes(pooling),
            normalize="Normalize" in module_paths,
        )

    @property
    def hidden_size(self) -> int:
        return int(self.hf_config.get("hidden_size") or self.hf_config["dim"])

    @property
    def dimensions(self) -> int:
        return self.hidden_size * len(self.pooling_modes)

    @property
    def is_standard_bert(self) -> bool:
        """Whether it has the one encoder architecture that the CPU kernels implement."""
        config = self.hf_config
        return (
            config.get("model_type") in ("bert", "roberta", "xlm-roberta")
            and config.get("hidden_act", "gelu") == "gelu"
            and config.get("position_embedding_type", "absolute") == "absolute"
            and not config.get("is_decoder")
            and config["intermediate_size"] % 64 == 0
            and config["hidden_size"] // config["num_attention_heads"] % 2 == 0
        )

    def count_parameters(self) -> int | None:
        if not self.is_standard_bert:
            return None
        config, hidden_size = self.hf_config, self.hidden_size
        intermediate_size = config["intermediate_size"]
        embedding_rows = config["vocab_size"] + config["max_position_embeddings"] + config.get("type_vocab_size", 2) + 2
        layer_parameters = hidden_size * (4 * hidden_size + 2 * intermediate_size + 9) + intermediate_size
        return int(embedding_rows * hidden_size + config["num_hidden_layers"] * layer_parameters)


def _validate_model(hf_config: dict[str, Any], model_config: dict[str, Any], module_types: set[str]) -> None:
    has_classifier = any(
        str(name).endswith("ForSequenceClassification") for name in hf_config.get("architectures") or ()
    )
    is_cross_encoder = model_config.get("model_type") == "CrossEncoder" or "LogitScore" in module_types
    if is_cross_encoder or (has_classifier and "Pooling" not in module_types):
        raise InvalidRequest(
            "This model is a reranker (cross-encoder) or a classifier: it outputs scores, and its hidden states are "
            "not embeddings. `kind: embedding` needs a bi-encoder, such as sentence-transformers/all-MiniLM-L6-v2.",
            code="unsupported_model",
        )
    for key in ("auto_map", "quantization_config", "is_encoder_decoder"):
        if hf_config.get(key):
            raise UnsupportedModel(f"`{key}`")
    if unsupported := module_types - {"Transformer", "Pooling", "Normalize"}:
        raise UnsupportedModel(f"the sentence-transformers module {min(unsupported)}")


def _read_pooling_modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged_modes = [mode for mode, flag in _FLAGS_BY_MODE.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged_modes or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unsupported := set(modes) - _FLAGS_BY_MODE.keys():
        raise UnsupportedModel(f"the pooling mode {min(unsupported)}")
    return modes
