"""Reads tensors from a model's safetensors files."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from submeter.core.errors import InvalidRequest
from submeter.engine.models.files import find_weight_files

if TYPE_CHECKING:
    import torch


class StoredTensor(NamedTuple):
    path: Path
    name: str
    dtype: str
    """As safetensors names it, such as `BF16`."""
    shape: tuple[int, ...]


def read_header(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: StoredTensor(path, name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}


def index_tensors(directory: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of all of a model's shards."""
    tensors: dict[str, StoredTensor] = {}
    for path in find_weight_files(directory):
        try:
            tensors |= read_header(path)
        except SafetensorError as error:
            raise InvalidRequest(f"Cannot read {path}: {error}. Download it again.") from None
    return tensors


def read_concatenated(parts: list[StoredTensor]) -> "torch.Tensor":
    """Returns the tensors, concatenated along their first dimension."""
    # Imported here because torch takes seconds and 200 MB, which a start from prepared weights does not need.
    import torch

    tensors: list[torch.Tensor] = [safe_open(part.path, "pt").get_tensor(part.name) for part in parts]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
