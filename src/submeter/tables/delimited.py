"""CSV and TSV. The suffix says little about the separator: Excel takes it from the computer's region."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from submeter.core.errors import InvalidRequest
from submeter.tables.headings import without_headings
from submeter.tables.layout import HEAD_ROWS, Row, Table, find_table, header_index, without_blanks
from submeter.tables.limits import MAX_ROW_CHARACTERS
from submeter.tables.text import raw_lines

SEPARATORS = "\t;,|"
"""In a tie the first wins: a comma in every row of a semicolon file is far likelier than the reverse."""
NO_SEPARATOR = "\x1f"


class _Trial(NamedTuple):
    """What one separator makes of the first rows."""

    header: list[str]
    misfits: int
    """Rows above the header, rows that it does not split, and rows with values beyond the header."""


def read(path: Path) -> Table:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = raw_lines(path, MAX_ROW_CHARACTERS)
    head = list(islice(lines, 10 * HEAD_ROWS))
    if head and head[0].startswith("```"):
        raise InvalidRequest("Line 1 is a Markdown code fence. Remove it, and the one at the end.")
    if head and (stated := re.match(r'"?sep=([^"\r\n])"?\W*$', head[0], re.IGNORECASE)):
        separator, head[0] = stated[1], "\n"
    else:
        trials = {separator: _try(head, separator) for separator in SEPARATORS}
        splitting = (separator for separator, trial in trials.items() if len(trial.header) > 1)
        separator = min(splitting, key=lambda separator: trials[separator].misfits, default=NO_SEPARATOR)
    spaced = _is_spaced(_try(head, separator).header)
    table = find_table(_rows(chain(head, lines), separator, spaced))
    table.rows = _within(table.rows, len(table.header), table.notes)
    return without_headings(table)


def _try(head: list[str], separator: str) -> _Trial:
    """The rows that fit are no measure: a wrong separator makes a row of each line within a quoted cell."""
    try:
        grid = (Row(0, cells) for cells in csv.reader(head, delimiter=separator))
        rows = list(islice(without_blanks(grid), HEAD_ROWS))
    except csv.Error:
        return _Trial([], 0)
    start = header_index(rows)
    # "Well, why?" below a lone name is prose in a file of one column, and not a header below a title.
    if not rows or (start and _is_spaced(rows[start].cells)):
        return _Trial([], 0)
    header = rows[start].cells
    fewest = len(header) if _is_spaced(header) else 2  # "Item;Weight, kg;Price, EUR" is not split by its commas.
    return _Trial(header, start + sum(len(row.cells) < fewest or row.filled[-1] >= len(header) for row in rows[start:]))


def _is_spaced(header: list[str]) -> bool:
    """Spaces belong to the values, unless the header shows that one follows every separator."""
    return len(header) > 1 and all(name.startswith(" ") for name in header[1:])


def _rows(lines: Iterable[str], separator: str, spaced: bool) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error:
        raise InvalidRequest(
            f"Line {number} has a quoted cell that is never closed, or has text or a space after its last quote. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def _within(rows: Iterable[Row], width: int, notes: list[str]) -> Iterator[Row]:
    """A long row has shifted its values into the wrong columns. A short one has usually just left out empty cells."""
    noted = False
    for row in rows:
        if len(row.cells) > width and any(map(str.strip, row.cells[width:])):
            raise InvalidRequest(
                f"Line {row.number} has {len(row.cells)} cells, and the header has {width}. "
                "Put quotes around text that holds the separator, or add the missing column names."
            )
        if len(row.cells) < width and not noted:
            notes.append(
                f"Some rows are shorter than the header, first at line {row.number}. Their last cells are empty."
            )
            noted = True
        yield row
