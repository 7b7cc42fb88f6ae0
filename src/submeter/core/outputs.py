"""Files that a command writes for its user."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from submeter.core.errors import InvalidRequest


def check_writable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise InvalidRequest(f"{path} cannot be written. Name a file in a folder that exists.")


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields where to write, alone in a folder. A file that is already at `path` is replaced only by a whole one."""
    check_writable(path)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (draft := Path(folder, "draft"))
        draft.replace(path)
