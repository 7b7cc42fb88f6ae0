"""A dataset as it is stored: Parquet whose columns are all text and have distinct names. An empty cell is ''."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.tables import duck
from submeter.tables.layout import Table, without_blanks
from submeter.tables.limits import (
    MAX_COLUMNS,
    MAX_HEADER_CHARACTERS,
    MAX_ROW_CHARACTERS,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    at_most,
)


class Summary(msgspec.Struct, frozen=True, tag=True):
    columns: list[str]
    rows: int
    notes: list[str]
    """What was decided about the file's layout, for the uploader to check."""


def fold(name: str) -> str:
    """What is left of a name without its letter case and spacing, so that review_text finds "Review Text"."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def store(table: Table, spool: Path, target: Path) -> Summary:
    """The rows pass through `spool`, since the columns are known only after the last one."""
    used: set[int] = set()
    count = characters = 0
    last: list[str] = []
    with spool.open("wb") as file:
        for row in without_blanks(table.rows):
            used.update(filled := row.filled)
            last = row.cells[: filled[-1] + 1]
            size = sum(map(len, last))
            count, characters = count + 1, characters + size + len(last)
            at_most(MAX_ROWS, count, "rows")
            at_most(MAX_COLUMNS, len(last), "columns")
            at_most(MAX_ROW_CHARACTERS, size, f"characters in row {row.number}")
            at_most(MAX_UNPACKED_BYTES, characters, "characters when unpacked")
            file.write(msgspec.json.encode(last) + b"\n")
    if not count:
        raise InvalidRequest("The file has no rows of data. It needs column names, and at least one row below them.")
    names = _names(table, used)
    if fold(last[min(len(last) - 1, *names)]).rstrip(":") in ("total", "totals", "grand total", "sum"):
        table.notes.append("The last row looks like a total, and was kept. Leave it out with WHERE if it is one.")
    duck.write_parquet(spool, [(name, f"coalesce(cells[{index + 1}], '')") for index, name in names.items()], target)
    return Summary(list(names.values()), count, table.notes)


def stored_rows(path: Path) -> Iterator[dict[str, str]]:
    with duck.connect(path) as connection:
        result = connection.execute(f"FROM {duck.PARQUET}", {"path": duck.pattern(path)})
        names = [column[0] for column in result.description]
        while page := result.fetchmany(2048):
            yield from (dict(zip(names, cells, strict=True)) for cells in page)


def _names(table: Table, used: set[int]) -> dict[int, str]:
    """By position. A column with neither a name nor a value is dropped, and a made-up name never takes a real one."""
    given = {
        index: name for index, cell in enumerate(table.header) if (name := " ".join(cell.replace("\0", " ").split()))
    }
    at_most(MAX_COLUMNS, len(given.keys() | used), "columns")
    at_most(MAX_HEADER_CHARACTERS, sum(map(len, given.values())), "characters in its columns' names")
    real = set(map(fold, given.values()))
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index in sorted(given.keys() | used):
        name = stem = given.get(index, f"column_{index + 1}")
        copy = 1
        while fold(name) in taken or (name != given.get(index) and fold(name) in real):
            copy += 1
            name = f"{stem}_{copy}"
        if name != given.get(index):
            cause = "repeats a name" if index in given else "has no name"
            table.notes.append(f"Column {index + 1} {cause}, so it is called {name!r}.")
        names[index] = name
        taken.add(fold(name))
    return names
