"""A decoder's dimensions, read from `config.json`. A setting that the engine does not implement is refused by name."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from submeter.core.errors import InvalidRequest
from submeter.engine.arrays import FloatArray
from submeter.engine.models.config_validation import read_rope_parameters, validate_config
from submeter.engine.models.files import read_json
from submeter.engine.models.ops import Activations, StepOps
from submeter.engine.models.registry import Architecture, HfConfig

Shape = tuple[int, ...]

EMBEDDING_TENSOR = "model.embed_tokens.weight"
LM_HEAD_TENSOR = "lm_head.weight"
FINAL_NORM_TENSOR = "model.norm.weight"


def get_layer_tensor_name(layer: int | str, module: str, parameter: str = "weight") -> str:
    return f"model.layers.{layer}.{module}.{parameter}"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: Architecture
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_tokens: int
    sliding_windows: tuple[int, ...]
    """For each layer, the number of tokens that a query attends to, itself included."""
    rms_norm_eps: float
    rope_parameters: dict[str, Any]
    biased_modules: frozenset[str]
    tie_word_embeddings: bool

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        return cls.from_dict(read_json(directory / "config.json"))

    @classmethod
    def from_dict(cls, config: HfConfig) -> Self:
        architecture = validate_config(config)
        try:
            return cls._from_validated_dict(config, architecture)
        except KeyError as error:
            raise InvalidRequest(f"The model's config.json lacks {error}.") from None

    @classmethod
    def _from_validated_dict(cls, config: HfConfig, architecture: Architecture) -> Self:
        num_heads, context_tokens = config["num_attention_heads"], config["max_position_embeddings"]
        window = config.get("sliding_window", 4096) or context_tokens
        sliding_layers = architecture.get_sliding_layers(config)
        flagged_modules = (modules for flag, modules in architecture.bias_flags.items() if config.get(flag))
        return cls(
            architecture=architecture,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_dim=config.get("head_dim") or architecture.default_head_dim or config["hidden_size"] // num_heads,
            context_tokens=context_tokens,
            sliding_windows=tuple(window if is_sliding else context_tokens for is_sliding in sliding_layers),
            rms_norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_parameters=read_rope_parameters(config),
            biased_modules=frozenset(architecture.biased_modules).union(*flagged_modules),
            tie_word_embeddings=config.get("tie_word_embeddings", False),
        )

    @property
    def family(self) -> str:
        return self.architecture.model_types[0]

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def has_qk_norm(self) -> bool:
        """Whether each query and key head is normalized before the rotary embedding."""
        return "qk_norm" in self.architecture.layer_modules

    @property
    def projection_parts(self) -> dict[str, tuple[int, ...]]:
        """For each of a layer's projections, the output sizes of the checkpoint modules that it concatenates."""
        query_size, kv_size = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return {
            "qkv_proj": (query_size, kv_size, kv_size),
            "o_proj": (self.hidden_size,),
            "gate_up_proj": (self.intermediate_size, self.intermediate_size),
            "down_proj": (self.hidden_size,),
        }

    @property
    def projection_input_sizes(self) -> dict[str, int]:
        return {
            "qkv_proj": self.hidden_size,
            "o_proj": self.num_heads * self.head_dim,
            "gate_up_proj": self.hidden_size,
            "down_proj": self.intermediate_size,
        }

    def compute_logits(self, ops: StepOps) -> Activations:
        return self.architecture.compute_logits(ops, self.num_layers)

    def get_tensor_shapes(self) -> dict[str, Shape]:
        """Returns every tensor that the checkpoint must hold, by its name in the files."""
        layer_shapes: dict[tuple[str, str], Shape] = {}
        for name, modules in self.architecture.layer_modules.items():
            for index, module in enumerate(modules):
                if name in self.projection_parts:
                    shape: Shape = (self.projection_parts[name][index], self.projection_input_sizes[name])
                else:
                    shape = (self.head_dim if name == "qk_norm" else self.hidden_size,)
                layer_shapes[module, "weight"] = shape
                if module in self.biased_modules:
                    layer_shapes[module, "bias"] = shape[:1]
        shapes = {
            get_layer_tensor_name(layer, module, parameter): shape
            for layer in range(self.num_layers)
            for (module, parameter), shape in layer_shapes.items()
        }
        shapes |= {EMBEDDING_TENSOR: (self.vocab_size, self.hidden_size), FINAL_NORM_TENSOR: (self.hidden_size,)}
        return shapes if self.tie_word_embeddings else shapes | {LM_HEAD_TENSOR: shapes[EMBEDDING_TENSOR]}

    def count_parameters(self) -> int:
        return sum(map(math.prod, self.get_tensor_shapes().values()))

    def compute_rope_frequencies(self) -> FloatArray:
        """Returns the rotation angle per position of each pair of a head's channels, as [head_dim / 2]."""
        rope = self.rope_parameters
        frequencies = rope["rope_theta"] ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":
            rotation_counts = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            unscaled_fraction = np.interp(rotation_counts, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            frequencies *= unscaled_fraction + (1 - unscaled_fraction) / rope["factor"]
        return np.asarray(frequencies, np.float32)
