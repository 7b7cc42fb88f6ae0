"""Finds a model's files in a directory or on the hub. Only data is downloaded, never code."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import constants, metadata_load, snapshot_download

from submeter.core.errors import InvalidRequest
from submeter.core.hub import MAX_TIMEOUT_S

MAX_HEADER_BYTES = 4 * 2**20
"""A safetensors header of some 25,000 tensors. The library allows 100 MB, and needs gigabytes to parse that."""
METADATA_PATTERNS = [
    "config.json",
    "README.md",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
]
MODEL_PATTERNS = [
    *METADATA_PATTERNS,
    "generation_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def resolve_model_directory(source: str, patterns: list[str], revision: str | None = None) -> Path:
    """Returns `source` if it is an absolute path. Otherwise downloads the hub's files that match `patterns`."""
    if Path(source).is_absolute():
        return Path(source)
    _limit_hub_timeouts()
    try:
        return Path(snapshot_download(source, allow_patterns=patterns, revision=revision))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InvalidRequest(
            f"`{source}` is not an absolute directory path, and downloading it from the hub failed ({cause}). "
            "Check the name; a gated model needs HF_TOKEN."
        ) from None


def _limit_hub_timeouts() -> None:
    """For a worker that did not inherit clamped variables. They override the library's timeout arguments."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_S)


def read_json(path: Path, *, required: bool = True) -> Any:
    if not required and not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"Cannot read {path}: {error}.") from None


def is_header_too_large(path: Path) -> bool:
    """A header that would end past the end of the file is left to the library, which reports it as corrupt."""
    with path.open("rb") as file:
        return MAX_HEADER_BYTES < int.from_bytes(file.read(8), "little") < path.stat().st_size


def find_weight_files(directory: Path) -> list[Path]:
    if (single_file := directory / "model.safetensors").exists():
        paths = [single_file]
    elif index := read_json(directory / "model.safetensors.index.json", required=False):
        paths = [directory / name for name in sorted(set(index["weight_map"].values()))]
    else:
        raise InvalidRequest(
            f"{directory} has no model.safetensors. Pickled weights can run code, so convert them first."
        )
    for path in paths:
        if is_header_too_large(path):
            raise InvalidRequest(f"The header of {path} is over {MAX_HEADER_BYTES >> 20} MiB. Save the model again.")
    return paths


def compute_fingerprint(directory: Path) -> str:
    """Returns a string that changes when the model's weights or configuration do."""
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in find_weight_files(directory)]
    return repr((files, (directory / "config.json").read_bytes()))


def read_license(directory: Path) -> str | None:
    """Returns the license that the model card declares."""
    try:
        declared = (metadata_load(directory / "README.md") or {}).get("license")
    except Exception:  # A missing or invalid model card does not prevent serving.
        return None
    return ", ".join(map(str, declared if isinstance(declared, list) else [declared])) if declared else None
