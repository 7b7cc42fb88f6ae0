"""One JSON object a line. A value that is not a string keeps its spelling, so 1.50 stays 1.50."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.tables.layout import Row, Table
from submeter.tables.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS, at_most
from submeter.tables.text import read_lines


def read(path: Path) -> Table:
    header: list[str] = []
    return Table(header, _rows(path, header))


def _rows(path: Path, header: list[str]) -> Iterator[Row]:
    decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])
    known: set[str] = set()
    for number, line in read_lines(path, MAX_ROW_CHARACTERS):
        try:
            record = {key: _text(bytes(value)) for key, value in decoder.decode(line).items()}
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(
                f"Line {number} is not a JSON object: {error}. "
                "Write one whole object on each line, with no array around them, no comments, and null for NaN."
            ) from None
        header += [key for key in record if key not in known]
        known.update(record)
        at_most(MAX_COLUMNS, len(header), "columns")
        yield Row(number, [record.get(key, "") for key in header])


def _text(value: bytes) -> str:
    if value.startswith(b'"'):
        return msgspec.json.decode(value, type=str)
    if value.startswith((b"[", b"{")):  # A model should read é, and not its escape.
        return value.decode() if b"\\u" not in value else msgspec.json.encode(msgspec.json.decode(value)).decode()
    return "" if value == b"null" else value.decode()
