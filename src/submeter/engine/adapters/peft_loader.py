"""Loads a PEFT adapter, validated against its base model. Anything that the engine would not apply is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from submeter.core.worker import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Method
from submeter.engine.adapters.peft_config import (
    PROJECTIONS_ONLY_ADVICE,
    RESAVE_ADVICE,
    InvalidAdapter,
    PeftConfig,
    read_peft_config,
    resolve_lora_alphas,
)
from submeter.engine.arrays import FloatArray
from submeter.engine.models.config import ModelConfig, Shape
from submeter.engine.models.files import MAX_HEADER_BYTES, is_header_too_large
from submeter.engine.models.tensor_files import read_header

MAX_LORA_RANK = 256
_NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(model\.layers\.\d+\.\w+\.\w+)\.(lora_A|lora_B|ia3_l)(?:\.weight)?")


@dataclass(frozen=True)
class AdapterModule:
    """An adapter's weights for one of the checkpoint modules that a projection concatenates."""

    output_offset: int
    """The index of the module's first output in the projection's outputs."""
    lora_a: FloatArray | None = None
    """[rank, input_size]."""
    lora_b: FloatArray | None = None
    """[rank, output_size], already multiplied by the LoRA scaling."""
    gains: FloatArray | None = None
    """T-Few's vector: [output_size], or [input_size] with `scales_input`."""
    scales_input: bool = False


@dataclass(frozen=True)
class AdapterWeights:
    method: Method
    modules: dict[str, list[AdapterModule]]
    """By `{layer}.{projection}`."""


class _TargetModule(NamedTuple):
    projection: str
    output_offset: int
    shape: Shape
    is_fused: bool
    """Whether other modules share its projection, and so its input."""


def load_adapter(directory: Path, config: ModelConfig) -> AdapterWeights:
    """No weight is read until the header has shown that all of them fit the base model."""
    peft_config, targets = read_peft_config(directory), _list_target_modules(config)
    shapes = _read_shapes(directory / ADAPTER_WEIGHTS)
    tensor_names = _group_by_module(shapes, targets)
    for module, names in tensor_names.items():
        _validate_shapes(peft_config, module, {kind: shapes[name] for kind, name in names.items()}, targets[module])
    alphas = resolve_lora_alphas(peft_config, tensor_names)
    tensors = _read_tensors(directory / ADAPTER_WEIGHTS)
    modules: dict[str, list[AdapterModule]] = defaultdict(list)
    for module, names in tensor_names.items():
        module_tensors, target = {kind: tensors[name] for kind, name in names.items()}, targets[module]
        modules[target.projection].append(
            _build_module(peft_config, module_tensors, alphas[module], target.output_offset)
        )
    return AdapterWeights("lora" if peft_config["peft_type"] == "LORA" else "t-few", dict(modules))


def _list_target_modules(config: ModelConfig) -> dict[str, _TargetModule]:
    """Returns the modules that an adapter may change, by their names in transformers."""
    return {
        f"model.layers.{layer}.{module}": _TargetModule(
            f"{layer}.{projection}",
            sum(output_sizes[:index]),
            (output_sizes[index], config.projection_input_sizes[projection]),
            len(output_sizes) > 1,
        )
        for projection, output_sizes in config.projection_parts.items()
        for index, module in enumerate(config.architecture.layer_modules[projection])
        for layer in range(config.num_layers)
    }


def _group_by_module(names: Iterable[str], targets: dict[str, _TargetModule]) -> dict[str, dict[str, str]]:
    """Returns, for each module, the name of its tensor of each kind."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        match = _TENSOR_NAME.fullmatch(name)
        if not match and re.search(r"\b(embed_tokens|lm_head)\b", name):
            cause = f"its tensor {name[:200]} changes the token embeddings or `lm_head`, which is not implemented"
            raise InvalidAdapter(cause, PROJECTIONS_ONLY_ADVICE)
        if not match or match[1] not in targets:
            raise InvalidAdapter(f"its tensor {name[:200]} matches no projection of this base model")
        if modules[match[1]].setdefault(match[2], name) != name:
            raise InvalidAdapter(f"it has {name} under two names", RESAVE_ADVICE)
    if not modules:
        raise InvalidAdapter("it has no tensors", RESAVE_ADVICE)
    return modules


def _validate_shapes(peft_config: PeftConfig, module: str, shapes: dict[str, Shape], target: _TargetModule) -> None:
    output_size, input_size = target.shape
    rank = (shapes.get("lora_A") or (0,))[0]
    if peft_config["peft_type"] == "IA3":
        scales_input = not target.is_fused and shapes == {"ia3_l": (1, input_size)}
        is_valid = scales_input or shapes == {"ia3_l": (output_size, 1)}
    else:
        is_valid = rank > 0 and shapes == {"lora_A": (rank, input_size), "lora_B": (output_size, rank)}
    if not is_valid:
        summary = ", ".join(f"{kind} {list(shape)}" for kind, shape in shapes.items())[:200]
        raise InvalidAdapter(f"its {summary} for {module} cannot be applied to a matrix of {list(target.shape)}")
    if rank:
        _validate_rank(peft_config, rank)


def _validate_rank(peft_config: PeftConfig, rank: int) -> None:
    if rank > MAX_LORA_RANK:
        raise InvalidAdapter(f"its rank is {rank:,}, and the limit is {MAX_LORA_RANK}", "Train it with a lower `r`.")
    pattern = peft_config.get("rank_pattern")
    if rank not in (peft_config.get("r", rank), *(pattern.values() if isinstance(pattern, dict) else ())):
        cause = f"its tensors have rank {rank}, and its {ADAPTER_CONFIG} says `r: {str(peft_config['r'])[:100]}`"
        raise InvalidAdapter(cause, "Send the two files that were saved together.")


def _build_module(
    peft_config: PeftConfig, tensors: dict[str, FloatArray], alpha: float, output_offset: int
) -> AdapterModule:
    if "ia3_l" in tensors:
        return AdapterModule(output_offset, gains=tensors["ia3_l"].ravel(), scales_input=tensors["ia3_l"].shape[1] > 1)
    rank = len(tensors["lora_A"])
    scaling = alpha / (math.sqrt(rank) if peft_config.get("use_rslora") else rank)
    lora_b = np.ascontiguousarray(tensors["lora_B"].T) * np.float32(scaling)
    return AdapterModule(output_offset, tensors["lora_A"], lora_b)


def _read_shapes(path: Path) -> dict[str, Shape]:
    try:
        with path.open("rb") as file:
            magic = file.read(8)
        if magic.startswith(b"PK\x03\x04"):
            cause = "its weights are a ZIP archive, as adapter_model.bin is, and not safetensors"
            raise InvalidAdapter(cause, RESAVE_ADVICE)
        if is_header_too_large(path):
            cause = f"the header of its {ADAPTER_WEIGHTS} is over {MAX_HEADER_BYTES >> 20} MiB"
            raise InvalidAdapter(cause, RESAVE_ADVICE)
        header = read_header(path)
    except (OSError, safetensors.SafetensorError):
        raise InvalidAdapter(f"its {ADAPTER_WEIGHTS} is missing or damaged", RESAVE_ADVICE) from None
    if unsupported := {tensor.dtype for tensor in header.values()} - _NUMPY_DTYPES.keys():
        raise InvalidAdapter(f"its tensors are {min(unsupported)}", "Save them as float32, float16 or bfloat16.")
    return {name: tensor.shape for name, tensor in header.items()}


def _read_tensors(path: Path) -> dict[str, FloatArray]:
    """Does not use torch, which a CPU worker does not import."""
    try:
        stored_tensors = safetensors.deserialize(path.read_bytes())
    except OSError:
        raise InvalidAdapter("it was deleted while it was being loaded", "Choose another.") from None
    tensors = {}
    for name, stored in stored_tensors:
        values = np.frombuffer(stored["data"], _NUMPY_DTYPES[stored["dtype"]]).reshape(stored["shape"])
        is_bfloat16 = stored["dtype"] == "BF16"
        tensors[name] = (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values.astype(np.float32)
        if not np.isfinite(tensors[name]).all():
            raise InvalidAdapter(f"its tensor {name[:200]} holds NaN or infinity")
    return tensors
