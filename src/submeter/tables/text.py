"""Lines of a text file, in UTF-8, UTF-16 or UTF-32."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from submeter.core.errors import InvalidRequest
from submeter.core.requests import MAX_BODY_BYTES
from submeter.tables.limits import at_most, few_blanks

UNDECODED = re.compile("[\udc80-\udcff]")
SAVE_AS_UTF8 = "Save the file as UTF-8 (in Excel, as “CSV UTF-8”)."


def raw_lines(path: Path, max_characters: int) -> Iterator[str]:
    """Every line with its ending. Only CR and LF end a line: U+2028 is text. A code page is never guessed."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as text:
        try:
            for number, line in enumerate(iter(lambda: text.readline(max_characters + 1), ""), 1):
                at_most(max_characters, len(line), f"characters in line {number}")
                if not line.isascii() and UNDECODED.search(line):
                    raise InvalidRequest(f"Line {number} is not UTF-8 text. {SAVE_AS_UTF8}")
                yield line.removeprefix("\ufeff")  # Files that were joined end to end have a mark in the middle.
        except UnicodeError:
            raise InvalidRequest(f"The file starts as {encoding.upper()} text, but is not. {SAVE_AS_UTF8}") from None


def read_lines(path: Path, max_characters: int = MAX_BODY_BYTES) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, without their endings, each with the number that an editor shows."""
    blank = 0
    for number, line in enumerate(raw_lines(path, max_characters), 1):
        if line.strip():
            yield number, line.rstrip("\r\n")
        else:
            few_blanks(blank := blank + 1, number - blank)
