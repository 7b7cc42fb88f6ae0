"""This gateway as the fleet sees it."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field

from submeter.control.board import Board
from submeter.control.registry import Registry
from submeter.core.fleet import Report, Traffic


@dataclass
class Presence:
    registry: Registry
    board: Board
    tell: Callable[[], Traffic]
    hear: Callable[[dict[str, Traffic]], None]
    started_at: float
    _peers: set[str] = field(default_factory=set)

    @property
    def revision(self) -> int:
        return self.registry.catalog.revision

    def report(self) -> Report:
        return Report(platform.node(), os.getpid(), self.started_at, self.revision, traffic=self.tell())

    async def keep_up(self, revision: int, peers: dict[str, Report]) -> None:
        if revision != self.revision:
            await self.registry.catch_up()
        if peers.keys() != self._peers:
            self._peers = set(peers)
            self.board.refresh()
        self.hear({name: report.traffic for name, report in peers.items()})
