"""A local copy of a fine-tuning job's folder in a bucket. Its methods block.

The saved state is uploaded after the checkpoints that it refers to. So those up to its step are whole, and any later
one is ignored and made again.
"""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
from safetensors import safe_open

from submeter.core.filesystems import open_folder
from submeter.core.tuning import DATA_FILE, STATE_FILE, WORK_FOLDER


class Mirror:
    def __init__(self, url: str, folder: Path) -> None:
        self._files, self._root = open_folder(url)
        self._folder, self._work = folder, folder / WORK_FOLDER
        self._uploaded_step = 0

    def download(self) -> None:
        self._work.mkdir()
        self._get(self._folder / DATA_FILE)
        if self._files.exists(self._remote(state := self._work / STATE_FILE)):
            self._get(state)
            self._uploaded_step = _step_of(state)
            for part in self._files.glob(f"{self._remote(self._work)}/step-*/*"):
                path = self._work.joinpath(*part.split("/")[-2:])
                if _number(path.parent) <= self._uploaded_step:
                    path.parent.mkdir(exist_ok=True)
                    self._get(path)

    def saved_step(self) -> int:
        return _step_of(self._work / STATE_FILE)

    def upload(self) -> None:
        (state := self._folder / STATE_FILE).unlink(missing_ok=True)
        state.hardlink_to(self._work / STATE_FILE)  # Training goes on, and replaces the file meanwhile.
        if (step := _step_of(state)) > self._uploaded_step:
            for part in self._work.glob("step-*/*"):
                if self._uploaded_step < _number(part.parent) <= step:
                    self._files.put_file(str(part), self._remote(part))
            self._files.put_file(str(state), self._remote(self._work / STATE_FILE))
            self._uploaded_step = step

    def _get(self, path: Path) -> None:
        self._files.get_file(self._remote(path), str(path))

    def _remote(self, path: Path) -> str:
        return f"{self._root}/{path.relative_to(self._folder)}"


@contextlib.contextmanager
def scratch(cache_dir: Path) -> Iterator[Path]:
    """An empty folder. Those of processes that were killed are removed now."""
    (parent := cache_dir / "training").mkdir(0o700, parents=True, exist_ok=True)
    for folder in parent.glob("*/"):
        with contextlib.suppress(filelock.Timeout), _owning(folder):
            pass
    with _owning(folder := parent / secrets.token_hex(8)):
        folder.mkdir()
        yield folder


@contextlib.contextmanager
def _owning(folder: Path) -> Iterator[None]:
    with filelock.FileLock(lock := folder.with_suffix(".lock"), blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _step_of(state: Path) -> int:
    return int(json.loads(safe_open(state, "numpy").metadata()["progress"])["step"])


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
