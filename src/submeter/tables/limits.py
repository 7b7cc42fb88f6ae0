"""How large a dataset may be. A small file can unpack to any size, so what comes out of it is bounded too."""

from submeter.core.errors import TooLarge

MAX_UNPACKED_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
MAX_ROW_CHARACTERS = 2_000_000
MAX_HEADER_CHARACTERS = 200_000
"""The names are kept in the file's record, which every listing and every query reads."""
EXCEL_ROWS = 2**20
MAX_EMPTY_CELLS = 64 * EXCEL_ROWS
MAX_WORKBOOK_ROWS = 4 * EXCEL_ROWS
MAX_WORKBOOK_GAPS = 128 * EXCEL_ROWS
"""The cells that a file leaves out before a row's last. They cost it no bytes, and the reader some time."""


def max_unpacked(packed_bytes: int) -> int:
    """A sheet packs to about a tenth, or a hundredth if it spells out one long text in every row."""
    return min(16 * 2**20 + 200 * packed_bytes, MAX_UNPACKED_BYTES)


def few_blanks(blank: int, filled: int) -> None:
    """Excel may write out a whole sheet of empty rows, and some programs leave one after each row of data."""
    at_most(EXCEL_ROWS, blank - filled, "empty rows")


def at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise TooLarge(
            f"The file has over {limit:,} {what}, which is the limit. Split it, or remove what is not needed."
        )
