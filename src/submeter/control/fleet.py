"""This gateway among the others. They meet only in the database, where each leaves a report and reads the rest.

No clocks are compared: a gateway is taken for dead by one that has watched its report stand still.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

import msgspec

from submeter.control.chores import background
from submeter.core.errors import Unavailable
from submeter.core.fleet import Report
from submeter.store.database import out_of_reach
from submeter.store.gateways import GatewayStore, Member
from submeter.store.notices import Notice, NoticeStore

BEAT_S = 0.25
DEAD_AFTER_S = 6
STALE_AFTER_S = 1.5
_PATIENCE_S = 5
_LONE_BEAT_S = 2
_HURRIED_BEAT_S = 0.03

type Listener = Callable[[str, bytes], Awaitable[None]]
"""It is given a notice's subject and body."""

log = logging.getLogger(__name__)


class Local(Protocol):
    """The rest of this gateway."""

    @property
    def revision(self) -> int: ...

    def report(self) -> Report: ...

    async def keep_up(self, revision: int, peers: dict[str, Report]) -> None: ...


class Fleet:
    def __init__(self, store: GatewayStore, notices: NoticeStore, *, alone: bool, standing: bool) -> None:
        """One that is `alone` can have no company. Only one that is `standing` can lead."""
        self.store, self.notices, self._alone, self._standing = store, notices, alone, standing
        self.members: dict[str, Report] = {}
        self.leader: str | None = None
        self.term = 0
        """It rises whenever this gateway gains or loses the lead."""
        self.in_office = False
        """A term's work has not all ended. It is not elected again meanwhile, so that work can do no more."""
        self.listeners: dict[str, Listener] = {}
        """By topic."""
        self._beats = self._fetched = self._heard = 0
        self._unheard: deque[Notice] = deque()
        self._seen: dict[str, tuple[int, float]] = {}
        self._fresh_at = self._resigned_at = -math.inf
        self._failing = False
        self._hurry, self._beaten = asyncio.Event(), asyncio.Event()

    @property
    def leads(self) -> bool:
        return self.leader == self.store.me

    @property
    def in_company(self) -> bool:
        return len(self.members) > 1

    @property
    def stale(self) -> bool:
        return not self._alone and time.monotonic() - self._fresh_at > STALE_AFTER_S

    @contextlib.asynccontextmanager
    async def joined(self, local: Local) -> AsyncIterator[None]:
        self._local = local
        self._fetched = self._heard = await self.store.join(0, self._report())
        try:
            while await self._beat():
                pass
            async with background(self._keep_beating()), background(self._keep_hearing()):
                yield
        finally:
            with contextlib.suppress(Unavailable):
                await self.store.leave()

    async def freshen(self) -> None:
        """A key may have been revoked meanwhile, so a gateway that has lost touch serves nothing."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                while self.stale and not self._failing:
                    await self.next_beat()
        if self.stale:
            raise out_of_reach()

    async def may_act(self) -> None:
        """Returns only while nobody else can have taken the lead."""
        while not (self.leads and time.monotonic() - self._fresh_at < DEAD_AFTER_S / 2):
            await self.next_beat()

    async def resign(self) -> None:
        """Gives another gateway the time to take the lead."""
        self._resigned_at = time.monotonic()
        with contextlib.suppress(Unavailable):
            await self.store.resign()

    async def next_beat(self) -> None:
        await self._beaten.wait()

    async def announce(self, topic: str, subject: str) -> None:
        """Returns when every gateway has acted on it."""
        if self._alone:
            return await self.listeners.get(topic, _ignore)(subject, b"")
        number = await self.notices.post(topic, {subject: b""})
        return await self._until(lambda report: report.heard >= number)

    async def spread(self) -> None:
        """Returns when every gateway has the records that this one has."""
        if not self._alone and self.members:
            revision = self._local.revision
            await self._until(lambda report: report.revision >= revision)

    async def _until(self, done: Callable[[Report], bool]) -> None:
        """A gateway that is slow or dead is not waited for. It catches up when it next reads the database."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALE_AFTER_S + BEAT_S):
                while not all(map(done, self.members.values())):
                    self._hurry.set()
                    await self.next_beat()

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(_HURRIED_BEAT_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONE_BEAT_S if self._alone or self._failing else BEAT_S):
                    await self._hurry.wait()
            self._hurry.clear()
            try:
                if await self._beat():
                    self._hurry.set()
                self._failing = False
            except Exception as error:
                self._failing = True
                if not isinstance(error, Unavailable):
                    log.exception("This gateway cannot keep up with the others")
            self._beaten.set()
            self._beaten = asyncio.Event()

    async def _beat(self) -> bool:
        """Returns whether there is something new to tell."""
        began, self._beats = time.monotonic(), self._beats + 1
        news = await self.store.beat(self._beats, report := self._report(), self._fetched)
        if self.store.me not in [member.id for member in news.members]:
            log.warning("The other gateways took this one for dead. It joins them again.")
            self._follow(None)
            await self.store.join(self._beats, report)
            return True
        self.members = {member.id: msgspec.json.decode(member.report, type=Report) for member in news.members}
        self._follow(next((member.id for member in news.members if member.leads), None))
        self._unheard += news.notices
        self._fetched = news.notices[-1].number if news.notices else self._fetched
        peers = {name: report for name, report in self.members.items() if name != self.store.me}
        await self._local.keep_up(news.revision, peers)
        silent, self._fresh_at = self._silent(news.members, began), began
        standing = self._standing and began - self._resigned_at > DEAD_AFTER_S
        if electing := standing and bool(silent or not self.leader) and (self.leads or not self.in_office):
            await self.store.elect(silent)
        return electing or news.revision > self.members[self.store.me].revision

    def _silent(self, members: list[Member], now: float) -> dict[str, int]:
        if now - self._fresh_at > DEAD_AFTER_S / 2:  # It was not watching, or nobody could reach the database.
            self._seen = {}
        before, self._seen = self._seen, {}
        for member in members:
            beat, since = before.get(member.id, (-1, now))
            self._seen[member.id] = member.beat, since if beat == member.beat else time.monotonic()
        return {name: beat for name, (beat, since) in self._seen.items() if now - since > DEAD_AFTER_S}

    def _follow(self, leader: str | None) -> None:
        led, self.leader = self.leads, leader
        self.term += led != self.leads

    async def _keep_hearing(self) -> None:
        """One that takes long, such as the end of a job, goes on beside the next."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self.next_beat()
                while self._unheard:
                    await asyncio.wait([tasks.create_task(self._act(notice := self._unheard.popleft()))], timeout=1)
                    self._heard = notice.number
                    self._hurry.set()

    async def _act(self, notice: Notice) -> None:
        try:
            await self.listeners.get(notice.topic, _ignore)(notice.subject, notice.body)
        except Exception:
            log.exception("A notice of %s was not acted on", notice.topic)

    def _report(self) -> bytes:
        return msgspec.json.encode(msgspec.structs.replace(self._local.report(), heard=self._heard))


async def _ignore(subject: str, body: bytes) -> None:
    pass
