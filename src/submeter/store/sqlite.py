"""What is particular to SQLite. It has one writer at a time, so it needs no other locks."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Table, create_engine, event
from sqlalchemy.dialects.sqlite import Insert, insert

_BUSY_S = 20


class Sqlite:
    failure: type[Exception] = sqlite3.Error
    lost: type[Exception] = sqlite3.InterfaceError
    begin_read = "BEGIN"

    def __init__(self, url: URL) -> None:
        Path(url.database or "").touch(0o600)
        options = {"isolation_level": None, "timeout": _BUSY_S}
        self.engine = create_engine(url, connect_args=options, paramstyle="named", hide_parameters=True)
        event.listen(self.engine, "connect", _configure)

    def begin_write(self, locks: Iterable[str]) -> str:
        return "BEGIN IMMEDIATE"

    def scrub(self, connection: Connection) -> bool:
        """It stops all writers while it waits for readers, and a backup reads for long."""
        connection.exec_driver_sql("PRAGMA busy_timeout = 20")
        try:
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_S * 1000}")

    def insert(self, table: Table) -> Insert:
        return insert(table)

    def writer(self, statement: Any) -> Callable[[Any, Sequence[dict[str, Any]]], None]:
        text = str(statement.compile(self.engine))
        return lambda cursor, rows: cursor.executemany(text, rows)


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # A commit is then with the operating system when it returns, and survives any death of this process.
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
    connection.executescript("PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON")
