"""This machine's copies of adapters that are kept in a bucket. An adapter never changes, so a copy is never stale."""

import contextlib
import hashlib
import logging
import shutil
import time
from pathlib import Path

import filelock

from submeter.core.errors import Unavailable
from submeter.core.filesystems import is_url, open_folder
from submeter.core.worker import ADAPTER_FILES

MAX_BYTES = 10 * 2**30
_SPARED_S = 600
"""One that was asked for this recently may be being read."""


def local_adapter(folder: str, cache_dir: Path) -> Path:
    """It blocks. All processes on the machine share the copies."""
    if not is_url(folder):
        return Path(folder)
    (cache := cache_dir / "adapters").mkdir(0o700, parents=True, exist_ok=True)
    copy = cache / hashlib.sha256(folder.encode()).hexdigest()
    with filelock.FileLock(cache / f"{copy.name[:2]}.lock"):
        if not copy.exists():
            _download(folder, copy)
        copy.touch()
    _trim(cache)
    return copy


def _download(url: str, copy: Path) -> None:
    (draft := copy.with_suffix(".draft")).mkdir(exist_ok=True)
    try:
        files, root = open_folder(url)
        for name in ADAPTER_FILES:
            files.get_file(f"{root}/{name}", str(draft / name))
    except Exception as error:  # Each kind of storage has errors of its own, which name the operator's bucket.
        logging.getLogger(__name__).warning("Cannot fetch %s: %r", url, error)
        shutil.rmtree(draft)
        raise Unavailable("The custom model's files could not be fetched. Try again.", retry_after_s=1) from None
    draft.rename(copy)


def _trim(cache: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process is at it too.
        total = 0
        for used, copy in sorted(((each.stat().st_mtime, each) for each in cache.glob("*/")), reverse=True):
            total += sum(part.stat().st_size for part in copy.iterdir())
            if total > MAX_BYTES and time.time() - used > _SPARED_S:
                shutil.rmtree(copy.rename(copy.with_suffix(".old")), ignore_errors=True)
