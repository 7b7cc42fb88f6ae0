"""Where tuning and check results are kept between starts."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from filelock import FileLock

from submeter.engine.cache_directory import open_versioned_directory


def open_cache_directory(cache_dir: str, card_name: str) -> Path:
    """One for each card model and each version of this package, torch and Triton. It also takes Triton's cache."""
    sources = (path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".txt"))
    identity = f"{card_name} {torch.__version__} {triton.__version__}"
    directory = open_versioned_directory(cache_dir, "gpu", sources, identity)
    os.environ.setdefault("TRITON_CACHE_DIR", str(directory / "triton"))
    return directory


def read_or_create(path: Path, create_content: Callable[[], bytes]) -> bytes:
    """Replicas that start together wait for the first, so the work is done once."""
    with FileLock(f"{path}.lock"):
        if not path.exists():
            (draft := Path(f"{path}.draft")).write_bytes(create_content())
            draft.replace(path)
        return path.read_bytes()
