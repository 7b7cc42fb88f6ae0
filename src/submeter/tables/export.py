"""Writes rows to a file, in the format that its suffix names."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.core.outputs import check_writable, drafting
from submeter.tables import duck

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NEGATIVE_NUMBER = re.compile(r"-([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?%?")
PARQUET_TYPES: list[tuple[set[type], str]] = [
    ({str}, "VARCHAR"),
    ({bool}, "BOOLEAN"),
    ({int}, "BIGINT"),
    ({int, float}, "DOUBLE"),
]

type Cells = Iterable[list[object]]


def check_output(path: Path) -> None:
    """Lets a command refuse a path before it spends tokens on the rows."""
    if path.suffix.lower() not in WRITERS:
        raise InvalidRequest(f"The output's name must end in one of {', '.join(WRITERS)}, and {path.name!r} does not.")
    check_writable(path)


def write_table(rows: Iterable[Mapping[str, object]], columns: Sequence[str], path: Path) -> None:
    """Streams the rows. A file that is already at `path` is replaced only once the new one is whole."""
    check_output(path)
    with drafting(path) as draft:
        WRITERS[path.suffix.lower()](([row.get(name) for name in columns] for row in rows), columns, draft)


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else msgspec.json.encode(value).decode()


def _inert(value: object) -> str:
    text = _text(value) or ""
    return "'" + text if FORMULA.match(text) and not NEGATIVE_NUMBER.fullmatch(text) else text


def _csv(rows: Cells, columns: Sequence[str], path: Path) -> None:
    """Without the byte-order mark, Excel reads the file in a code page."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        write_csv(rows, columns, file)


def write_csv(rows: Cells, columns: Sequence[str], file: IO[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_inert, columns))
    writer.writerows(map(_inert, cells) for cells in rows)


def _jsonl(rows: Cells, columns: Sequence[str], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(dict(zip(columns, cells, strict=True))) + b"\n" for cells in rows)


def _parquet(rows: Cells, columns: Sequence[str], path: Path) -> None:
    """A column's type comes from its Python values and never from their spelling, so '007' stays text."""
    seen: list[set[type]] = [set() for _ in columns]
    with (spool := path.with_name("spool")).open("wb") as file:
        for cells in rows:
            for types, cell in zip(seen, cells, strict=True):
                if cell is not None:
                    types.add(type(cell))
            file.write(msgspec.json.encode([_text(cell) for cell in cells]) + b"\n")
    kinds = [next((kind for held, kind in PARQUET_TYPES if types <= held), "VARCHAR") for types in seen]
    duck.write_parquet(spool, [(name, f"cells[{at + 1}]::{kinds[at]}") for at, name in enumerate(columns)], path)


WRITERS = {".csv": _csv, ".jsonl": _jsonl, ".parquet": _parquet}
