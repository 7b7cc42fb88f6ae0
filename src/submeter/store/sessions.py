"""Browsers' sessions. They are read afresh for each request, so a sign-out holds on every gateway at once."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select

from submeter.store.audit import Deed, write_deeds
from submeter.store.database import Database
from submeter.store.schema import sessions

MAX_PER_HOLDER = 1000


class Session(NamedTuple):
    digest: str
    expires_at: float
    tenant_id: str
    name: str
    key_id: str | None
    groups: list[str]
    """Those that admitted a person."""


class SessionStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, session: Session, deed: Deed) -> None:
        """A holder's oldest sessions make room for it."""
        theirs = select(sessions.c.digest).filter_by(tenant_id=session.tenant_id, name=session.name)
        oldest = theirs.order_by(sessions.c.expires_at.desc()).offset(MAX_PER_HOLDER - 1)

        def work(connection: Connection) -> None:
            connection.execute(delete(sessions).where(sessions.c.digest.in_(oldest)))
            connection.execute(insert(sessions), session._asdict())
            write_deeds(connection, [deed])

        await self._database.write(work)

    async def find(self, digest: str) -> Session | None:
        query = select(sessions).filter_by(digest=digest)
        row = await self._database.read(lambda connection: connection.execute(query).first())
        return Session(*row) if row else None

    async def remove(self, digest: str, deed: Deed | None) -> None:
        def work(connection: Connection) -> None:
            if connection.execute(delete(sessions).filter_by(digest=digest)).rowcount and deed:
                write_deeds(connection, [deed])

        await self._database.write(work)

    async def sweep(self, now: float) -> None:
        await self._database.erase(sessions.c.digest, sessions.c.expires_at <= now)
