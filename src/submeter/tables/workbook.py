"""Excel workbooks. A cell becomes what was typed into it, which takes its number format as well as its value."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import cache, partial
from itertools import islice
from operator import is_not
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from submeter.core.errors import InvalidRequest, TooLarge
from submeter.tables.headings import without_headings
from submeter.tables.layout import HEAD_ROWS, Row, Table, find_table, without_blanks
from submeter.tables.limits import EXCEL_ROWS, MAX_WORKBOOK_GAPS, MAX_WORKBOOK_ROWS, at_most, max_unpacked

_is_written = partial(is_not, EMPTY_CELL)


def read(path: Path) -> Table:
    if not zipfile.is_zipfile(path):
        raise InvalidRequest(
            "This is not an xlsx workbook. It may have a password, be cut short, or be an xls or CSV file that was "
            "renamed. Save it from Excel as xlsx, with no password."
        )
    with zipfile.ZipFile(path) as archive:  # zipfile never unpacks more than a member declares.
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > (limit := max_unpacked(path.stat().st_size)):
        raise TooLarge(
            f"It has over {limit:,} bytes when unpacked, the limit for its size. Split it, or save it as CSV."
        )
    sheets = [sheet for sheet in _open(path, values=True).worksheets if sheet.sheet_state == "visible"]
    seen: Counter[str] = Counter()
    widths = {sheet: width for sheet in sheets if (width := _width(sheet, seen))}
    # Beside a sheet of several columns, a sheet of one is a page of notes.
    tables = [sheet for sheet, width in widths.items() if width > 1] or list(widths)
    if len(tables) > 1:
        names = ", ".join(repr(sheet.title) for sheet in tables)
        raise InvalidRequest(f"Several sheets hold data: {names}. Hide or delete all but one.")
    table = find_table(_rows(_calculated(path, tables[0])) if tables else [])
    if len(widths) > 1:
        table.notes.append(f"Only the sheet {tables[0].title!r} was read.")
    return without_headings(table)


def _open(path: Path, *, values: bool) -> Any:
    """Given a path, openpyxl insists on a suffix. The file closes when the converting process ends."""
    return openpyxl.load_workbook(path.open("rb"), read_only=True, data_only=values, keep_links=False)


def _cells(sheet: Any, seen: Counter[str]) -> Iterator[tuple[int, list[Any]]]:
    """The cells that the file holds. `seen` counts for all the sheets, since there may be any number of them."""
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    for number, padded in enumerate(sheet.iter_rows(), 1):
        seen["rows"] += 1
        at_most(EXCEL_ROWS, number, "rows in a sheet")
        at_most(MAX_WORKBOOK_ROWS, seen["rows"], "empty rows in its sheets")
        if padded:
            cells = list(filter(_is_written, padded))
            seen["gaps"] += len(padded) - len(cells)
            at_most(MAX_WORKBOOK_GAPS, seen["gaps"], "empty cells before the ends of its rows")
            yield number, cells


def _rows(written: Iterable[tuple[int, list[Any]]]) -> Iterator[Row]:
    """Each ends at its last value, however far its formatting goes."""
    last = 0
    for number, cells in written:
        if texts := {cell.column: text for cell in cells if (text := _text(cell))}:
            yield Row(number, [texts.get(column, "") for column in range(1, max(texts) + 1)], number > last + 1)
            last = number


def _width(sheet: Any, seen: Counter[str]) -> int:
    return max((len(row.filled) for row in islice(without_blanks(_rows(_cells(sheet, seen))), HEAD_ROWS)), default=0)


def _calculated(path: Path, sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """A formula that was never calculated looks like an empty cell, until the sheet is read again for its formulas."""
    formulas = None
    for number, cells in _cells(sheet, Counter()):
        if empty := [index for index, cell in enumerate(cells) if cell.value is None and cell.data_type == "n"]:
            formulas = formulas or _cells(_open(path, values=False)[sheet.title], Counter())
            written = next(row for at, row in formulas if at == number)
            for cell in map(written.__getitem__, empty):
                if cell.data_type == "f":
                    raise InvalidRequest(
                        f"Cell {cell.coordinate} holds a formula with no result. Open the file in Excel and save it."
                    )
        yield number, cells


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            # An emoji may be escaped as its two UTF-16 halves.
            return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16") if "_x" in value else value
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format)
        case datetime() if value.time() == time() and "h" not in _bare(cell.number_format).lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


@cache
def _bare(number_format: str) -> str:
    """The format for positive numbers, without colours, regions, padding, quotes and escapes."""
    return re.sub(r'\[[^\]]*\]|[_*].|["\\]', "", number_format.split(";")[0])


def _number(value: float, number_format: str) -> str:
    """Zeros that the format adds are kept. Digits that it hides are kept too, and currency and grouping are not."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel holds 15 digits.
    sign, number = "-" if number < 0 else "", number.copy_abs()
    mask = _bare(number_format)
    if "%" in mask and not re.search(r'["\\]\s*%', number_format):
        return f"{sign}{number.scaleb(2):f}%"
    whole, _, fraction = f"{number:f}".partition(".")
    if zeros := re.fullmatch(r"(0+)(?:\.(0+))?", mask):
        whole, fraction = whole.zfill(len(zeros[1])), fraction.ljust(len(zeros[2] or ""), "0")
    elif re.fullmatch(r"[A-Z(-]*00[0 ()/-]*", mask) and not fraction and len(whole) <= mask.count("0"):
        digits = iter(whole.zfill(mask.count("0")))  # A postcode, a telephone number or a code such as INV-0007.
        whole = "".join(next(digits) if mark == "0" else mark for mark in mask)
    return sign + whole + ("." + fraction if fraction else "")
