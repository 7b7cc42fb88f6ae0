"""A job's folder. Each thing in it is written aside and then renamed, so a crash leaves it whole or absent."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from submeter.core.errors import Conflict
from submeter.core.tuning import STATE_FILE
from submeter.tuning.progress import Progress

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Workspace:
    def __init__(self, folder: Path, weights: dict[str, torch.Tensor], optimizer: torch.optim.AdamW) -> None:
        self._folder, self._weights, self._optimizer = folder, weights, optimizer
        self._state = folder / STATE_FILE

    def resume(self, fingerprint: str) -> Progress:
        """Sets the weights and the optimizer to what was last saved."""
        if not self._state.exists():
            self.save(progress := Progress(fingerprint))
            return progress
        progress = msgspec.json.decode(safe_open(self._state, "pt").metadata()["progress"], type=Progress)
        if progress.fingerprint != fingerprint:
            raise Conflict(
                "This job was begun with another model, file or settings, so it cannot resume. Start a new job."
            )
        if progress.step:
            saved = load_file(self._state)
            for name, weight in self._weights.items():
                weight.detach().copy_(saved[name])
                moments = {key: saved[f"{name}/{key}"].to(weight.device, copy=True) for key in _MOMENTS}
                self._optimizer.state[weight] = moments
        return progress

    def save(self, progress: Progress) -> None:
        tensors = dict(self._weights)
        for name, weight in self._weights.items():
            tensors |= {f"{name}/{key}": value for key, value in self._optimizer.state.get(weight, {}).items()}
        draft = self._draft() / self._state.name
        save_file(tensors, draft, {"progress": msgspec.json.encode(progress).decode()})
        _publish(draft, self._state)

    def checkpoint(self, step: int, export: Callable[[Path], None]) -> Path:
        """One that an earlier process left is kept, since it may be in use."""
        folder = self._folder / f"step-{step}"
        if not folder.exists():
            export(draft := self._draft())
            _publish(draft, folder)
        return folder

    def _draft(self) -> Path:
        shutil.rmtree(draft := self._folder / "draft", ignore_errors=True)
        draft.mkdir()
        return draft


def _publish(draft: Path, place: Path) -> None:
    for path in (*draft.glob("*"), draft):
        _sync(path)
    draft.replace(place)
    _sync(place.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
