"""Finds the table in a grid of cells that was laid out for people."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from submeter.core.errors import InvalidRequest
from submeter.tables.limits import MAX_EMPTY_CELLS, at_most, few_blanks

HEAD_ROWS = 100
"""How many rows decide where the header is."""
MAX_TITLE_ROWS = 20


class Row(NamedTuple):
    number: int
    cells: list[str]
    after_gap: bool = False

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip()]


@dataclass
class Table:
    """What every reader gives. `header` and `notes` may grow until `rows` is spent."""

    header: list[str]
    rows: Iterable[Row]
    notes: list[str] = field(default_factory=list)


def without_blanks(rows: Iterable[Row]) -> Iterator[Row]:
    gap, blank, cells = False, 0, 0
    for count, row in enumerate(rows, 1):
        if any(map(str.strip, row.cells)):
            yield row._replace(after_gap=True) if gap else row
            gap = False
        else:
            gap, blank, cells = True, blank + 1, cells + len(row.cells)
            few_blanks(blank, count - blank)
            at_most(MAX_EMPTY_CELLS, cells, "cells in empty rows")


def header_index(head: list[Row]) -> int:
    """How many rows come before the header: comments, then details that an empty row sets apart or one-cell titles."""
    if len(head) > 1 and _is_comment(head[0]):
        return 1 + header_index(head[1:])
    filled = [row.filled for row in head]
    # A row like ",name" is a header whose first column has no name, as pandas writes it.
    if len(head) < 2 or (filled[0] == filled[1][1:] and not head[1].after_gap):
        return 0
    top = head[: MAX_TITLE_ROWS + 1]
    widths = [1 if _is_detail(row) else len(row.filled) for row in top]
    for index in range(1, len(top)):
        if top[index].after_gap and max(widths[:index]) < min(widths[index], 3):
            return index
    titles = next((index for index, width in enumerate(widths) if width > 1), 0)
    mostly_wide = 2 * sum(len(cells) > 1 for cells in filled[titles:]) > len(head) - titles
    return titles if mostly_wide else 0


def _is_comment(row: Row) -> bool:
    """Such as "# Source: Acme, Inc". Columns' names may start with # too, as in "# of items" or "#1: Name,#2: City"."""
    return bool(re.match(r"#[^:]+: ", row.cells[0])) and all(row.cells[at].startswith(" ") for at in row.filled[1:])


def _is_detail(row: Row) -> bool:
    """Such as "Exported:", then a date."""
    return (
        len(row.filled) == 2
        and row.cells[row.filled[0]].rstrip().endswith(":")
        and not row.cells[row.filled[1]].rstrip().endswith(":")
    )


def find_table(grid: Iterable[Row]) -> Table:
    rows = without_blanks(grid)
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        raise InvalidRequest("The file is empty. It needs a row of column names, then the data.")
    start = header_index(head)
    if not start and len(head) > 2 and len(head[0].filled) == 1 and head[1].after_gap and not head[2].after_gap:
        raise InvalidRequest(
            f"Row {head[0].number} could be a title or the name of the only column. "
            "Remove the title, or the empty row below the name."
        )
    notes = [f"The column names are in row {head[start].number}. The rows above it were left out."] if start else []
    return Table(head[start].cells, chain(head[start + 1 :], rows), notes)
