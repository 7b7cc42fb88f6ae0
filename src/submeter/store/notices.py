"""What gateways tell each other: the latest word on each subject of a topic."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from submeter.store.database import Database, upsert
from submeter.store.schema import notices

_KEPT_S = 8 * 86_400
"""Longer than anything that a notice could concern stays in a gateway's memory."""


class Notice(NamedTuple):
    topic: str
    subject: str
    number: int
    at: float
    body: bytes


class NoticeStore:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    async def post(
        self,
        topic: str,
        bodies: Mapping[str, bytes],
        *,
        quiet: bool = False,
        check: Callable[[Connection], None] = lambda _: None,
    ) -> int:
        """Returns their number. Quiet ones are not sent round, and wait to be asked for."""
        statement = upsert(self._database.dialect, notices, "number", "at", "body")

        def work(connection: Connection) -> int:
            check(connection)
            number = 0 if quiet else (connection.scalar(select(func.max(notices.c.number))) or 0) + 1
            common = {"topic": topic, "number": number, "at": self._clock()}
            connection.execute(statement, [common | {"subject": name, "body": body} for name, body in bodies.items()])
            return number

        return await self._database.write(work, "notices")

    async def read(self, topic: str, subject: str | None = None) -> dict[str, bytes]:
        query = select(notices.c.subject, notices.c.body).where(notices.c.topic == topic)
        query = query if subject is None else query.where(notices.c.subject == subject)
        return await self._database.read(lambda connection: dict(connection.execute(query).all()))

    async def sweep(self, current: Collection[str]) -> None:
        """Removes old ones, unless their subject is current. The latest stays, so that numbers never fall."""
        old = (notices.c.at < self._clock() - _KEPT_S) & notices.c.subject.not_in(current)
        latest = select(func.max(notices.c.number)).correlate(None).scalar_subquery()
        await self._database.erase(notices.c.subject, old & (notices.c.number < latest))
