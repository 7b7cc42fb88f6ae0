"""The format: a ZIP file with a manifest, a line of JSON for each row, and the stored files."""

import contextlib
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.store.files import HOMES

FORMAT = 1
MANIFEST = "submeter-backup.json"
_MAX_MANIFEST_BYTES = 2**30
_PART = r"[\w-][\w.-]*"
_STORED = re.compile(rf"(file-{_PART}|{HOMES})(/{_PART})+", re.ASCII)
_DAMAGE = (BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError, KeyError)


class Contents(msgspec.Struct):
    columns: list[str]
    rows: int


class Format(msgspec.Struct):
    format: int


class Manifest(Format):
    taken_at: int
    revision: str
    """That of the database's schema."""
    tables: dict[str, Contents]
    files: dict[str, int]
    """Sizes, by path in the file store."""
    lost: list[str]
    """What the database names, and the file store did not have."""


def table_entry(name: str) -> str:
    return f"tables/{name}.jsonl"


def file_entry(path: str) -> str:
    return f"files/{path}"


def is_backup(path: Path) -> bool:
    """A spreadsheet is a ZIP file too."""
    with contextlib.suppress(*_DAMAGE), ZipFile(path) as archive:
        return MANIFEST in archive.namelist()
    return False


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[ZipFile, Manifest]]:
    """Every checksum and every path has been checked by the time it yields."""
    with path.open("rb") as file:
        try:
            archive = ZipFile(file)
            manifest = _checked(archive)
        except _DAMAGE as error:
            cause = str(error).strip("\"'")[:200]
            raise InvalidRequest(f"{path} is cut short, damaged or not a backup ({cause}). Use another copy.") from None
        yield archive, manifest


def _checked(archive: ZipFile) -> Manifest:
    if archive.getinfo(MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise BadZipFile("its manifest is too large")
    text = archive.read(MANIFEST)
    if msgspec.json.decode(text, type=Format).format > FORMAT:
        raise InvalidRequest("This backup was made by a newer Submeter. Upgrade this one.")
    manifest = msgspec.json.decode(text, type=Manifest)
    for path in manifest.files:
        if not _STORED.fullmatch(path):
            raise BadZipFile(f"{path!r} is no place in a file store")
    listed = {MANIFEST, *map(table_entry, manifest.tables), *map(file_entry, manifest.files)}
    for name in listed.symmetric_difference(archive.namelist()):
        raise BadZipFile(f"its manifest disagrees about {name!r}")
    if broken := archive.testzip():
        raise BadZipFile(f"the checksum of {broken} is wrong")
    return manifest
