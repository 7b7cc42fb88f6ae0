"""Rows out of a database and into one. Tables are found by reflection, so this suits every revision of the schema."""

import base64
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import IO, Any

from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import JSON, Connection, LargeBinary, MetaData, Table, delete, func, insert, select
from sqlalchemy.exc import SQLAlchemyError

from submeter.core.errors import InvalidRequest, Unavailable
from submeter.store.backup.archive import Contents
from submeter.store.database import alembic_config, cause_of, dialect_for, parse_url

LEFT_OUT = {
    "alembic_version",
    *("daily_tokens", "daily_time"),  # Triggers fill them again.
    *("gateways", "claims", "notices"),  # They are about processes that a copy does not have.
    "installation",  # Under the same id, a copy would stop the original's replicas and could sweep its files.
    "sessions",  # Or a sign-out since the backup would be undone.
}
type Row = dict[str, Any]
_RESET: dict[str, Row] = {"meters": {"reserved": 0, "lease_ends": 0}}
_BYTES_AT_ONCE = 2**20


@contextlib.contextmanager
def transaction(url: str, *, writing: bool) -> Iterator[Connection]:
    """It migrates nothing, and may last for hours. To write, it takes the lock that a starting server needs."""
    dialect = dialect_for(parse_url(url))
    try:
        with dialect.engine.begin() as connection:
            connection.exec_driver_sql(dialect.begin_write(["schema"]) if writing else dialect.begin_read).close()
            if _is_postgresql(connection):
                connection.exec_driver_sql("SET idle_in_transaction_session_timeout = 0; SET statement_timeout = 0")
            yield connection
    except (SQLAlchemyError, dialect.failure) as error:
        raise Unavailable(f"The database failed: {cause_of(error)}.") from None
    finally:
        dialect.engine.dispose()


def reflect(connection: Connection) -> Mapping[str, Table]:
    """Each comes after those that it refers to."""
    (metadata := MetaData()).reflect(connection)
    return {str(table.name): table for table in metadata.sorted_tables}


def migrations(connection: Connection, revision: str, holder: str) -> Config:
    """Refuses a revision that this version does not know."""
    config = alembic_config(connection)
    if revision not in {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}:
        raise InvalidRequest(f"{holder} was made by a newer Submeter. Upgrade this one.")
    return config


def dump(connection: Connection, table: Table, output: IO[bytes]) -> Contents:
    encode = json.JSONEncoder(separators=(",", ":"), default=lambda data: base64.b64encode(data).decode()).encode
    at_once, count = 20 if _binary(table) else 2000, 0
    with connection.execute(select(table).execution_options(yield_per=at_once)) as result:
        for rows in result.partitions():
            output.write("".join(f"{encode(tuple(row))}\n" for row in rows).encode())
            count += len(rows)
    return Contents([str(column.name) for column in table.columns], count)


def load(connection: Connection, table: Table, columns: list[str], lines: IO[bytes]) -> int:
    """Replaces whatever a migration put in the table. Returns the number of rows."""
    for column in table.columns:
        if isinstance(column.type, JSON):
            column.type.none_as_null = bool(column.nullable)
    connection.execute(delete(table))
    binary, reset = _binary(table), _RESET.get(table.name, {})

    def decode(line: bytes) -> Row:
        row = dict(zip(columns, json.loads(line), strict=True)) | reset
        return row | {name: base64.b64decode(row[name]) for name in binary if row[name] is not None}

    if _is_postgresql(connection):
        _copy(connection, table, map(decode, lines))
    else:
        while page := lines.readlines(_BYTES_AT_ONCE):
            connection.execute(insert(table), list(map(decode, page)))
    return connection.execute(select(func.count()).select_from(table)).scalar_one()


def _copy(connection: Connection, table: Table, rows: Iterator[Row]) -> None:
    """In one statement. The sums' triggers run for each, and rewriting a row in one transaction gets ever slower."""
    dialect = connection.dialect
    binders = {each.name: each.type.dialect_impl(dialect).bind_processor(dialect) for each in table.columns}
    target, *names = map(dialect.identifier_preparer.quote, [table.name, *binders])
    cursor: Any = connection.connection.cursor()
    with cursor, cursor.copy(f"COPY {target} ({', '.join(names)}) FROM STDIN") as copy:
        for row in rows:
            copy.write_row([bind(row[name]) if bind else row[name] for name, bind in binders.items()])
    if (serial := table.autoincrement_column) is not None:
        connection.execute(select(func.setval(func.pg_get_serial_sequence(target, serial.name), func.max(serial))))


def _binary(table: Table) -> list[str]:
    return [column.name for column in table.columns if isinstance(column.type, LargeBinary)]


def _is_postgresql(connection: Connection) -> bool:
    return connection.dialect.name == "postgresql"
