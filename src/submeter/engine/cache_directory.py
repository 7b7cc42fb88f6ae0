"""Directories for what a worker prepares once: compiled kernels, packed weights, tuning and check results."""

import contextlib
import hashlib
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

_RETENTION_S = 30 * 86_400
"""How long another version's directory is kept after its last use."""


def open_versioned_directory(cache_dir: str, prefix: str, sources: Iterable[Path], identity: str = "") -> Path:
    """Returns the directory for this content of `sources` and this `identity`, and removes long-unused others."""
    content = identity.encode() + b"".join(path.read_bytes() for path in sorted(sources))
    directory = Path(cache_dir, f"{prefix}-{hashlib.sha256(content).hexdigest()[:16]}")
    directory.mkdir(parents=True, exist_ok=True)
    directory.touch()
    for other in Path(cache_dir).glob(f"{prefix}-*"):
        with contextlib.suppress(OSError):  # Another worker may be removing it too.
            if time.time() - other.stat().st_mtime > _RETENTION_S:
                shutil.rmtree(other)
    return directory
