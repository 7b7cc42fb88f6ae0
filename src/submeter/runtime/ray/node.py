"""A machine whose cores are shared out among the actors on it. Ray only counts them."""

import asyncio
import contextlib
import fcntl
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import filelock

from submeter.core.resources import Allotment, Need
from submeter.runtime.machine import Machine


class Node(Machine):
    """A core is held by a lock on its file, which ends with the actor. Its GPUs are those that Ray gave the actor."""

    def __init__(self, environment: Mapping[str, str], cache_dir: Path) -> None:
        super().__init__(environment)
        self._folder = cache_dir / f"held-{platform.node()}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._turn = filelock.FileLock(self._folder / "turn")
        """To look at a core is to hold it for a moment."""
        self._locks: list[IO[bytes]] = []

    @property
    def free(self) -> Allotment:
        with self._turn:
            return self.whole._replace(cores=tuple(filter(self._is_free, self.whole.cores)))

    def take(self, need: Need) -> Allotment:
        """For good. If Ray was told of more CPUs than there are, some are shared."""
        with self._turn:
            own = self.free.cores[-need.cpus :]
            for core in own:
                self._locks.append(lock := (self._folder / str(core)).open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX)
        shared = [core for core in reversed(self.whole.cores) if core not in own][: need.cpus - len(own)]
        return Allotment(tuple(sorted((*own, *shared))), self.whole.gpus, need.memory_gb)

    async def follow(self) -> None:
        """Keeps a floating replica off the cores that other actors take."""
        known = None
        while True:
            if known != (known := self.free):
                self._changed()
            await asyncio.sleep(0.5)

    def _is_free(self, core: int) -> bool:
        with (self._folder / str(core)).open("ab") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
