"""Parquet from other programs, whose columns may have any type."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from submeter.tables import duck
from submeter.tables.layout import Row, Table
from submeter.tables.limits import MAX_COLUMNS, MAX_ROWS, at_most


def read(path: Path) -> Table:
    header: list[str] = []
    return Table(header, _rows(path, header))


def _rows(path: Path, header: list[str]) -> Iterator[Row]:
    values = {"path": duck.pattern(path)}
    with duck.connect(path) as connection:
        columns = connection.execute(f"DESCRIBE FROM {duck.PARQUET}", values).fetchall()
        [(count,)] = connection.execute(f"SELECT count(*) FROM {duck.PARQUET}", values).fetchall()
        at_most(MAX_ROWS, count, "rows")
        at_most(MAX_COLUMNS, len(columns), "columns")
        header += [name for name, *_ in columns]
        cells = ", ".join(_text(f"#{number}", kind) for number, (_, kind, *_) in enumerate(columns, 1))
        connection.execute(f"SELECT {cells} FROM {duck.PARQUET}", values)
        for number, row in enumerate(chain.from_iterable(iter(lambda: connection.fetchmany(64), [])), 1):
            yield Row(number, [cell or "" for cell in row])


def _text(column: str, kind: str) -> str:
    if kind.endswith("]") or kind.startswith(("STRUCT", "MAP")):
        return f"to_json({column})::VARCHAR"
    if kind == "BLOB":  # Older writers do not mark their strings as text.
        return f"coalesce(try(decode({column})), {column}::VARCHAR)"
    if kind in ("FLOAT", "DOUBLE"):  # NaN is how NumPy leaves a cell empty.
        return f"nullif({column}::VARCHAR, 'nan')"
    return f"{column}::VARCHAR"
