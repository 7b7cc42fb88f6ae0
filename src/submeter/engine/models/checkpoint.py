"""A checkpoint's tensors, validated against its configuration and under the engine's names."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from submeter.core.errors import InvalidRequest
from submeter.engine.errors import UnsupportedModel
from submeter.engine.models.config import (
    EMBEDDING_TENSOR,
    FINAL_NORM_TENSOR,
    LM_HEAD_TENSOR,
    ModelConfig,
    get_layer_tensor_name,
)
from submeter.engine.models.files import compute_fingerprint
from submeter.engine.models.tensor_files import index_tensors, read_concatenated

if TYPE_CHECKING:
    import torch

_FLOAT_DTYPES = ("F32", "F16", "BF16")


class Checkpoint(Mapping[str, "torch.Tensor"]):
    """Each access reads one CPU tensor in its stored dtype, so that a model is never in memory twice.

    The keys are `embedding`, `lm_head`, `final_norm`, `{layer}.{name}` for each of `Architecture.layer_modules`, and
    `{key}.bias`. The constructor reads only the headers, and does not import torch.
    """

    def __init__(self, directory: Path, config: ModelConfig) -> None:
        self.directory, self.config = directory, config
        self._stored_tensors = index_tensors(directory)
        self.fingerprint = compute_fingerprint(directory)
        self.has_tied_lm_head = LM_HEAD_TENSOR not in self._stored_tensors
        """Whether `lm_head` and `embedding` are the same stored tensor."""
        self._validate_tensors()
        self._source_names = {
            "embedding": [EMBEDDING_TENSOR],
            "lm_head": [EMBEDDING_TENSOR if self.has_tied_lm_head else LM_HEAD_TENSOR],
            "final_norm": [FINAL_NORM_TENSOR],
        }
        for layer in range(config.num_layers):
            for name, modules in config.architecture.layer_modules.items():
                for parameter, suffix in (("weight", ""), ("bias", ".bias")):
                    source_names = [get_layer_tensor_name(layer, module, parameter) for module in modules]
                    if source_names[0] in self._stored_tensors:
                        self._source_names[f"{layer}.{name}{suffix}"] = source_names

    def __getitem__(self, name: str) -> "torch.Tensor":
        return read_concatenated([self._stored_tensors[source_name] for source_name in self._source_names[name]])

    def __contains__(self, name: object) -> bool:
        return name in self._source_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._source_names)

    def __len__(self) -> int:
        return len(self._source_names)

    def _validate_tensors(self) -> None:
        shapes, stored_tensors = self.config.get_tensor_shapes(), self._stored_tensors
        if not self.has_tied_lm_head:
            shapes[LM_HEAD_TENSOR] = shapes[EMBEDDING_TENSOR]
        if missing := shapes.keys() - stored_tensors.keys():
            raise InvalidRequest(f"The checkpoint lacks {min(missing)}, which its config.json requires.")
        if unexpected := {name for name in stored_tensors.keys() - shapes.keys() if not name.endswith("inv_freq")}:
            raise UnsupportedModel(f"the tensor {min(unexpected)}")
        for name, shape in shapes.items():
            if (stored := stored_tensors[name]).dtype not in _FLOAT_DTYPES:
                raise UnsupportedModel(f"{stored.dtype} weights")
            if stored.shape != shape:
                raise InvalidRequest(f"{name} has the shape {stored.shape}, but config.json implies {shape}.")
