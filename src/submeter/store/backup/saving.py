"""Backs up a live installation.

Files have no snapshot, but they never change, and each is stored before its row and removed after it. So they are
copied first. Then the database's snapshot is taken, and the few that are new in it are added. If one of those has gone
already, so has its row, and another snapshot is taken.
"""

import asyncio
import contextlib
import filecmp
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
from sqlalchemy import Connection, Table, select

from submeter.core.errors import Conflict, NotFound, Unavailable
from submeter.core.tuning import DATA_FILE, STATE_FILE, WORK_FOLDER
from submeter.core.worker import ADAPTER_FILES
from submeter.store.backup.archive import FORMAT, MANIFEST, Contents, Manifest, file_entry, table_entry
from submeter.store.backup.tables import LEFT_OUT, dump, migrations, reflect, transaction
from submeter.store.backup.transfers import for_each
from submeter.store.files import ADAPTER, CONTENT, HOMES, TABLE
from submeter.store.folders import Folders

_PARTS = {ADAPTER: tuple(ADAPTER_FILES), "dataset": (CONTENT, TABLE)}
_MAX_SNAPSHOTS = 500
_MAX_REREADS = 5
_NOTHING_THERE = "That database holds no installation. Give the server's --data-dir or --database-url."


class Stored(NamedTuple):
    folder: str
    parts: tuple[str, ...]
    version: tuple[int, ...] = ()
    """A batch's output may be written twice under one id."""


class Copies:
    """Stored folders, copied to this machine."""

    def __init__(self, folders: Folders, root: Path) -> None:
        self._folders, self._root = folders, root
        self._made: dict[Stored, Path] = {}
        self._count = 0
        self.missing: set[Stored] = set()

    def fetch(self, wanted: set[Stored], *, progress: bool) -> bool:
        """False if something is found missing for the first time."""

        async def one(stored: Stored) -> None:
            self._count += 1
            copy = self._root / str(self._count)
            try:
                await self._get(stored.folder, stored.parts, copy)
                self._made[stored] = copy
            except FileNotFoundError:
                self.missing.add(stored)
            if progress and stored.folder.startswith(HOMES):
                await self._progress(f"{stored.folder}/{WORK_FOLDER}", copy / WORK_FOLDER)

        before = len(self.missing)
        for_each(sorted(wanted - self._made.keys() - self.missing), one)
        return len(self.missing) == before

    def move_into(self, archive: ZipFile, wanted: set[Stored]) -> dict[str, int]:
        sizes = {}
        for stored in sorted(wanted - self.missing):
            for part in sorted(filter(Path.is_file, (copy := self._made[stored]).rglob("*"))):
                sizes[path := f"{stored.folder}/{part.relative_to(copy)}"] = part.stat().st_size
                archive.write(part, file_entry(path))
                part.unlink()
        return sizes

    async def _progress(self, work: str, copy: Path) -> None:
        """The state goes first, since the checkpoints that it refers to are whole before it is saved."""
        with contextlib.suppress(FileNotFoundError):
            await self._get(work, (STATE_FILE,), copy)
            if self._folders.remote and not await self._steady(work, copy / STATE_FILE):
                shutil.rmtree(copy)
                return
            for name in await self._folders.names(work):
                if name.startswith("step-"):
                    with contextlib.suppress(FileNotFoundError):
                        await self._get(f"{work}/{name}", _PARTS[ADAPTER], copy / name)

    async def _steady(self, work: str, state: Path) -> bool:
        """A large object comes in ranges, and the job may replace it between two. So two copies must agree."""
        for _ in range(_MAX_REREADS):
            earlier = state.replace(state.with_name("earlier"))
            await self._folders.get(state, work, STATE_FILE)
            same = filecmp.cmp(earlier, state, shallow=False)
            earlier.unlink()
            if same:
                return True
        return False

    async def _get(self, folder: str, parts: tuple[str, ...], copy: Path) -> None:
        """All the parts or none."""
        copy.mkdir(parents=True)
        try:
            for part in parts:
                await self._folders.get(copy / part, folder, part)
        except FileNotFoundError:
            shutil.rmtree(copy)
            raise


def save(database_url: str, files_url: str, output: IO[bytes], scratch: Path) -> Manifest:
    """`scratch` is an empty folder, with room for the files."""
    if database_url.startswith("sqlite") and not Path(database_url.partition(":///")[2]).exists():
        raise NotFound(_NOTHING_THERE)
    copies = Copies(folders := Folders(files_url), scratch)
    with transaction(database_url, writing=False) as connection:
        _revision(connection, tables := reflect(connection))
        _check_pair(connection, tables, folders)
        wanted = _named(connection, tables)
    # A job's progress is copied only now: if a later snapshot has it unfinished, nobody was removing its folder.
    copies.fetch(wanted, progress=True)
    with ZipFile(output, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for _ in range(_MAX_SNAPSHOTS):
            with transaction(database_url, writing=False) as connection:
                taken_at, revision = int(time.time()), _revision(connection, tables := reflect(connection))
                if copies.fetch(wanted := _named(connection, tables), progress=False):
                    contents = _dump_all(connection, tables, archive)
                    break
        else:
            raise Unavailable("Files come and go faster than they can be copied. Try again when the server is calmer.")
        lost = sorted(stored.folder for stored in wanted & copies.missing)
        manifest = Manifest(FORMAT, taken_at, revision, contents, copies.move_into(archive, wanted), lost)
        archive.writestr(MANIFEST, msgspec.json.encode(manifest))
    return manifest


def _revision(connection: Connection, tables: Mapping[str, Table]) -> str:
    if not {"alembic_version", "records"} <= tables.keys():
        raise NotFound(_NOTHING_THERE)
    migrations(connection, revision := str(connection.scalar(select(tables["alembic_version"]))), "The database")
    return revision


def _check_pair(connection: Connection, tables: Mapping[str, Table], folders: Folders) -> None:
    if "installation" in tables and (mark := connection.scalar(select(tables["installation"].c.mark))):
        try:
            asyncio.run(folders.size(mark))
        except FileNotFoundError:
            raise Conflict(
                f"This database's files are not in {folders.url()}. Give the server's --files-url."
            ) from None


def _named(connection: Connection, tables: Mapping[str, Table]) -> set[Stored]:
    named = set()
    if (files := tables.get("files")) is not None:
        for name, purpose, *version in connection.execute(select(*files.c["id", "purpose", "bytes", "created_at"])):
            named.add(Stored(name, _PARTS.get(purpose, (CONTENT,)), tuple(version)))
    if (jobs := tables.get("tuning_jobs")) is not None:
        for name in connection.scalars(select(jobs.c.id).where(jobs.c.unfinished)):
            named.add(Stored(f"{HOMES}/{name}", (DATA_FILE,)))
    return named


def _dump_all(connection: Connection, tables: Mapping[str, Table], archive: ZipFile) -> dict[str, Contents]:
    contents = {}
    for name, table in tables.items():
        if name not in LEFT_OUT:
            with archive.open(table_entry(name), "w", force_zip64=True) as entry:
                contents[name] = dump(connection, table, entry)
    return contents
