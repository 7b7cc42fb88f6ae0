"""Opens the database, brings its schema up to date, and runs transactions off the event loop."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Column, ColumnElement, Connection, Engine, Row, Table, delete, make_url, select
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from submeter.core.errors import InvalidRequest, Unavailable, needs_extra
from submeter.store.sqlite import Sqlite

type Rows = Sequence[Row[*tuple[Any, ...]]]
type Departed = Callable[[Iterable[str]], Awaitable[set[str]]]
"""Picks from some tenants' ids those of tenants that were deleted."""
_ERASED_AT_ONCE = 500
_SCRUB_TRIES = 20

log = logging.getLogger(__name__)


class Dialect(Protocol):
    engine: Engine
    failure: type[Exception]
    lost: type[Exception]
    """The failure that a new connection may mend."""
    begin_read: str

    def begin_write(self, locks: Iterable[str]) -> str:
        """Takes the locks before the first read, so that what was read under them still holds at the commit."""

    def scrub(self, connection: Connection) -> bool:
        """Clears deleted rows from the log file too. False if a reader is in the way."""

    def insert(self, table: Table) -> Any:
        """An insert that can say what to do on a conflict."""

    def writer(self, statement: Any) -> Callable[[Any, Sequence[dict[str, Any]]], None]:
        """Compiles an insert of whole rows once, for a cursor of the driver."""


class Database:
    def __init__(self, url: str) -> None:
        parsed = parse_url(url)
        self.name = parsed.set(query={}).render_as_string().removeprefix("sqlite:///")
        self.dialect = dialect_for(parsed)
        self.local = isinstance(self.dialect, Sqlite)
        self.engine, self._failures = self.dialect.engine, (SQLAlchemyError, self.dialect.failure)
        self._unscrubbed = False
        self._threads, self._spare_thread = ThreadPoolExecutor(8), ThreadPoolExecutor(1)
        try:
            self.transact(
                lambda connection: command.upgrade(alembic_config(connection), "head"),
                self.dialect.begin_write(["schema"]),
            )
        except CommandError as error:
            self.close()
            raise Unavailable(f"{self.name} was written by a newer Submeter ({error}). Upgrade this one.") from None
        except self._failures as error:
            self.close()
            raise Unavailable(f"Cannot open {self.name}: {cause_of(error)}.") from None

    async def read[Result](self, work: Callable[[Connection], Result], *, urgent: bool = False) -> Result:
        """The work sees one moment. If it is urgent, it waits behind no other kind."""
        return await self._run(work, self.dialect.begin_read, urgent)

    async def write[Result](
        self, work: Callable[[Connection], Result], lock: str = "", *, urgent: bool = False
    ) -> Result:
        """Writes that name the same lock run one after another, on whichever gateways."""
        return await uninterrupted(self._run(work, self.dialect.begin_write([lock]), urgent))

    async def distinct(self, column: Column[Any]) -> set[Any]:
        return await self.read(lambda connection: set(connection.scalars(select(column).distinct())))

    async def erase(
        self,
        key: Column[Any],
        which: ColumnElement[bool],
        account: Callable[[Connection, Rows], None] | None = None,
        *told: ColumnElement[Any],
    ) -> int:
        """Deletes rows in short transactions, so that requests go on.

        In each transaction, `account` is given the `told` values of the rows that went.
        """
        some = key.in_(select(key).where(which).limit(_ERASED_AT_ONCE)) & which

        def work(connection: Connection) -> int:
            gone = connection.execute(delete(key.table).where(some).returning(*told or [key])).all()
            if account:
                account(connection, gone)
            return len(gone)

        total = 0
        while count := await self.write(work):
            total += count
            await asyncio.sleep(0.002)
        self._unscrubbed |= bool(total)
        for _ in range(_SCRUB_TRIES if total else 1):
            if self._unscrubbed:
                self._unscrubbed = False
                if not await self._run(self.dialect.scrub, "SELECT 1", False):
                    self._unscrubbed = True
                    await asyncio.sleep(0.05)
        return total

    def transact[Result](self, work: Callable[[Connection], Result], begin: str) -> Result:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(begin).close()
            return work(connection)

    def close(self) -> None:
        for threads in (self._threads, self._spare_thread):
            threads.shutdown()
        self.engine.dispose()

    async def _run[Result](self, work: Callable[[Connection], Result], begin: str, urgent: bool) -> Result:
        threads, context = self._spare_thread if urgent else self._threads, contextvars.copy_context()
        try:
            return await asyncio.wrap_future(threads.submit(lambda: context.run(self.transact, work, begin)))
        except self._failures as error:
            raise unreachable(error) from None


def upsert(dialect: Dialect, table: Table, *columns: str) -> Any:
    """An insert that sets those columns where the row exists."""
    adding = dialect.insert(table)
    return adding.on_conflict_do_update(
        index_elements=table.primary_key, set_={name: adding.excluded[name] for name in columns}
    )


async def uninterrupted[Result](work: Awaitable[Result]) -> Result:
    """A cancellation takes effect only once the work has ended, so that nothing lands behind the canceller's back."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(asyncio.shield(task), return_exceptions=True)
        raise


def unreachable(error: Exception) -> Unavailable:
    log.error("The database failed: %s", cause_of(error))
    return out_of_reach()


def out_of_reach() -> Unavailable:
    return Unavailable("The database cannot be reached. Try again shortly.", code="store_unavailable", retry_after_s=1)


def cause_of(error: Exception) -> str:
    """Later lines may quote a row."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def parse_url(url: str) -> URL:
    with contextlib.suppress(ArgumentError, ValueError):
        if "@" not in ((parsed := make_url(url)).host or ""):  # Or part of a password would be shown as the host.
            return parsed
    raise InvalidRequest("Write the database's URL as postgresql://USER:PASSWORD@HOST:PORT/NAME, with %40 for an @.")


def dialect_for(url: URL) -> Dialect:
    if url.get_backend_name() == "sqlite":
        return Sqlite(url)
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise InvalidRequest(f"A `{url.get_backend_name()}` database is not supported. Use postgresql://.")
    with needs_extra("cluster", "PostgreSQL"):
        from submeter.store.postgresql import Postgresql
    return Postgresql(url)


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "submeter.store:migrations")
    return config
