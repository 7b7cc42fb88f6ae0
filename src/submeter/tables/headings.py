"""Rows below the header that are not data: units, the header again, or a second row of names.

What can be nothing else is dropped, and what could be either is refused.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile

from submeter.core.errors import InvalidRequest
from submeter.tables.dataset import fold
from submeter.tables.layout import HEAD_ROWS, Row, Table
from submeter.tables.limits import MAX_COLUMNS, at_most

MAX_HEADINGS = 3
MANY_FIGURES = 10
"""Above fewer, one word is no surprise: the answers to a short quiz may be Rome, 4 and 12."""
_FIGURE = re.compile(
    r"(?:[A-Z]{3} )?\W*+\d[\d\W]*+(?:[^\W\d]{1,3}+(?![^\W\d])[\d\W]*+){0,2}"
    r"|(?:\d\d?\W+[^\W\d]+|[^\W\d]+\.? \d\d?)\W+\d{4}"
)
"""Such as 12, $1,200, USD 5, 5 kg, 3 January 2024 or Jan 3, 2024."""
_YEAR = re.compile(r"(19|20)\d\d")
_MISSING = re.compile(r"(?i)[-\u2013\u2014.?*]*|#.*|n\W?[ad]\.?|na[nt]|null|none|nil|unknown|missing|tb[acd]|-?inf|\\N")
_SYMBOL = (
    r"(?:[kcmµμn]?[gmlsvw]|k?wh|[khm]?pa|[km]?hz|[kmgt]b|kcal|lbs?|oz|ft|mi|mph|rpm|ppm|bar|sec|min|h|hrs?|hours|days"
    r"|years|pcs|units?|percent|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|°[cf]?|[%‰$€£¥₹])[23²³]?"
)
_UNIT = re.compile(
    rf"(?i)(?:in )?(?:1/)?{_SYMBOL}(?:/{_SYMBOL})?|[-\u2013\u2014]+|[(\[](?!\W*\d[\d\W]*$).{{1,20}}[)\]]"
)
"""Or anything short in brackets, but for numbers."""


def without_headings(table: Table) -> Table:
    rows = _without_repeats(table.rows, table.header, table.notes)
    head = list(islice(rows, HEAD_ROWS))
    at_most(MAX_COLUMNS, max(len(row.filled) for row in (Row(0, table.header), *head)), "columns")
    suspects = list(takewhile(_has_no_figure, head[: MAX_HEADINGS + 1]))
    body = head[len(suspects) :]
    figures = _figures(body) if 0 < len(suspects) <= MAX_HEADINGS else {}
    if len(head) > 1:
        _refuse_groups(table.header, head[0], head[1:])
    for row in suspects:
        cells = _cells(row)
        if len(cells) > 1 and list(map(fold, row.cells)) == list(map(fold, table.header)):
            table.notes.append(f"Row {row.number} repeats the column names, and was left out.")
        elif (
            len(table.header) > 1 and _values(row).keys() & figures.keys() and all(map(_UNIT.fullmatch, cells.values()))
        ):
            table.notes.append(f"Row {row.number} holds units, and was left out.")
        else:
            _doubt(row, head[1:], figures, table.notes)
            break
        head.remove(row)
    return Table(table.header, chain(head, rows), table.notes)


def _without_repeats(rows: Iterable[Row], header: list[str], notes: list[str]) -> Iterator[Row]:
    """Exports that were joined, or printed in pages, have the header many times. Figures may recur as data."""
    names = _cells(Row(0, header)).values()
    worded, noted = len(names) > 1 and not all(map(_FIGURE.fullmatch, names)), False
    for row in rows:
        if not worded or row.cells != header:
            yield row
        elif not noted:
            notes.append(f"Rows that repeat the column names were left out, first row {row.number}.")
            noted = True


def _cells(row: Row) -> dict[int, str]:
    return {index: row.cells[index].strip() for index in row.filled}


def _values(row: Row) -> dict[int, str]:
    """Without the marks that stand for a missing value."""
    return {index: cell for index, cell in _cells(row).items() if not _MISSING.fullmatch(cell)}


def _has_no_figure(row: Row) -> bool:
    return not any(_FIGURE.fullmatch(cell) and not _UNIT.fullmatch(cell) for cell in _cells(row).values())


def _figures(body: list[Row]) -> dict[int, int]:
    """The columns that hold nothing but figures, each with how many."""
    columns: dict[int, list[str]] = {}
    for row in body:
        for index, cell in _values(row).items():
            columns.setdefault(index, []).append(cell)
    return {index: len(cells) for index, cells in columns.items() if all(map(_FIGURE.fullmatch, cells))}


def _refuse_groups(header: list[str], row: Row, body: list[Row]) -> None:
    """A name that spans several columns leaves all but the first of them unnamed. A remark has little below it."""
    named, cells = _cells(Row(0, header)), _cells(row)
    first = min(named)
    unnamed = [index for index in cells if index > first and index not in named]
    unnamed = [index for index in unnamed if 2 * sum(index in other.filled for other in body) > len(body)]
    if unnamed and all(_YEAR.fullmatch(cell) or not _FIGURE.fullmatch(cell) for cell in cells.values()):
        raise InvalidRequest(
            f"Row {row.number} looks like a second row of column names: it has {cells[unnamed[0]][:40]!r} in column "
            f"{unnamed[0] + 1}, which the header leaves unnamed. Keep one header row, with a name for every column."
        )


def _doubt(row: Row, body: list[Row], figures: dict[int, int], notes: list[str]) -> None:
    """A row is data if one of its values comes again further down its column."""
    cells = _values(row)
    words = [index for index in cells if index in figures]
    if not words or any(cells.items() & _cells(other).items() for other in body):
        return
    if len(words) > 1 or figures[words[0]] >= MANY_FIGURES or _UNIT.fullmatch(cells[words[0]]):
        raise InvalidRequest(
            f"Row {row.number} looks like units or a second row of column names: it has {cells[words[0]][:40]!r} in "
            f"column {words[0] + 1}, above numbers or dates. Keep one header row, or if this is data, move it down."
        )
    notes.append(f"Row {row.number} was kept as data. Remove it if it holds units or more column names.")
