"""The gateways that are alive, and which of them leads."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, select, update

from submeter.core.errors import Unavailable
from submeter.store.database import Database
from submeter.store.notices import Notice
from submeter.store.schema import gateways, notices, revisions

_BEAT = update(gateways).where(gateways.c.id == bindparam("me"))
_MEMBERS = select(*gateways.c["id", "leads", "beat", "report"])
_LATEST = select(*(select(func.max(each)).scalar_subquery() for each in (revisions.c.revision, notices.c.number)))
_NEWS = select(*notices.c[Notice._fields]).where(notices.c.number > bindparam("heard")).order_by(notices.c.number)


class Member(NamedTuple):
    id: str
    leads: bool
    beat: int
    report: bytes


class News(NamedTuple):
    members: list[Member]
    revision: int
    notices: list[Notice]


class GatewayStore:
    def __init__(self, database: Database, gateway: str, seat: str) -> None:
        """The seat is the machine and the data folder."""
        self._database, self.me, self._seat = database, gateway, seat

    async def others_seated(self) -> bool:
        others = select(exists().where(gateways.c.seat != self._seat))
        return bool(await self._database.read(lambda connection: connection.scalar(others)))

    async def clear_seat(self, *, every: bool) -> None:
        """For a server that has just locked its data folder: whoever used that before is dead."""
        statement = delete(gateways) if every else delete(gateways).where(gateways.c.seat == self._seat)
        await self._database.write(lambda connection: connection.execute(statement), "election")

    async def join(self, beat: int, report: bytes) -> int:
        """Returns the number of the latest notice."""

        def work(connection: Connection) -> int:
            connection.execute(
                insert(gateways).values(id=self.me, seat=self._seat, leads=False, beat=beat, report=report)
            )
            return connection.execute(_LATEST).one()[1] or 0

        return await self._database.write(work, "election", urgent=True)

    async def beat(self, beat: int, report: bytes, heard: int) -> News:
        """If this gateway is not among the members, it was taken for dead."""

        def work(connection: Connection) -> News:
            connection.execute(_BEAT, {"me": self.me, "beat": beat, "report": report})
            members = [Member(*row) for row in connection.execute(_MEMBERS)]
            revision, latest = connection.execute(_LATEST).one()
            news = connection.execute(_NEWS, {"heard": heard}) if (latest or 0) > heard else ()
            return News(members, revision or 0, [Notice(*row) for row in news])

        return await self._database.write(work, self.me, urgent=True)

    async def elect(self, silent: Mapping[str, int]) -> None:
        """Removes the gateways that are still at these beats, and takes the lead if nobody has it."""

        def work(connection: Connection) -> None:
            for name, beat in silent.items():
                connection.execute(delete(gateways).where(gateways.c.id == name, gateways.c.beat == beat))
            if not connection.scalar(select(exists().where(gateways.c.leads))):
                connection.execute(_BEAT, {"me": self.me, "leads": True})

        await self._database.write(work, "election", urgent=True)

    async def resign(self) -> None:
        await self._database.write(lambda connection: connection.execute(_BEAT, {"me": self.me, "leads": False}))

    async def leave(self) -> None:
        await self._database.write(
            lambda connection: connection.execute(delete(gateways).where(gateways.c.id == self.me))
        )


def check_leads(connection: Connection, gateway: str) -> None:
    """It then leads at least until the transaction ends."""
    if not connection.scalar(select(gateways.c.leads).where(gateways.c.id == gateway).with_for_update()):
        raise Unavailable("Another gateway has taken the lead.", retry_after_s=1)
