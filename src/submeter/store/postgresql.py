"""What is particular to PostgreSQL."""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from sqlalchemy import URL, Connection, Dialect, String, Table, column, create_engine, event, select, text
from sqlalchemy.dialects.postgresql import Insert, insert

_PATIENCE = {"connect_timeout": "3", "keepalives_idle": "5", "keepalives_interval": "1", "tcp_user_timeout": "8000"}
"""A database that has gone silent is given up on within seconds. The URL may say otherwise."""
_ESCAPE = re.compile("\x01([\x01\x02])")


class Postgresql:
    failure: type[Exception] = psycopg.Error
    lost: type[Exception] = psycopg.OperationalError
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ"

    def __init__(self, url: URL) -> None:
        url = url.set(drivername="postgresql+psycopg", query={**_PATIENCE, **url.query})
        options = {"autocommit": True, "client_encoding": "utf8"}
        self.engine = create_engine(url, connect_args=options, pool_size=12, hide_parameters=True)
        self.engine.dialect.colspecs = {**self.engine.dialect.colspecs, String: _AnyText}
        event.listen(self.engine, "connect", _configure)

    def begin_write(self, locks: Iterable[str]) -> str:
        """Everyone takes locks in one order, so that nobody waits in a ring."""
        numbers = ",".join(map(str, sorted({zlib.crc32(name.encode()) for name in locks})))
        return f"BEGIN; SELECT pg_advisory_xact_lock(each) FROM unnest('{{{numbers}}}'::bigint[]) AS each"

    def scrub(self, connection: Connection) -> bool:
        """That is left to its vacuum."""
        return True

    def insert(self, table: Table) -> Insert:
        return insert(table)

    def writer(self, statement: Any) -> Callable[[Any, Sequence[dict[str, Any]]], None]:
        """The rows go as one JSON value, which costs one round trip and no Python for each row."""
        table = statement.table
        names = table.columns.keys()
        source = text(f"json_populate_recordset(NULL::{table.name}, CAST(:rows AS json))")
        given: Any = select(*map(column, names)).select_from(source)
        compiled = str(statement.from_select(names, given).compile(self.engine))
        return lambda cursor, rows: cursor.execute(compiled, {"rows": msgspec.json.encode(rows).decode()})


class _AnyText(String):
    """PostgreSQL's text cannot hold a NUL, and people's can."""

    render_bind_cast = True

    def bind_processor(self, dialect: Dialect) -> Any:
        return lambda value: value and value.replace("\x01", "\x01\x01").replace("\0", "\x01\x02")

    def result_processor(self, dialect: Dialect, coltype: object) -> Any:
        return lambda value: value and _ESCAPE.sub(lambda found: "\0" if found[1] == "\x02" else "\x01", value)


class _Number(Loader):
    """No column is `numeric`, but sums and means are."""

    def load(self, data: Buffer) -> int | float:
        return msgspec.json.decode(data, type=int | float)


def _configure(connection: psycopg.Connection[Any], _: object) -> None:
    connection.adapters.register_loader("numeric", _Number)
    # A gateway that freezes must not keep its locks.
    connection.execute("SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '20s'")
