"""The rows of a user's table."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    from submeter import tables

    with tempfile.TemporaryDirectory() as folder:
        for note in tables.convert(path, path.name, stored := Path(folder, "table")).notes:
            print(note, file=sys.stderr)
        yield from tables.stored_rows(stored)
