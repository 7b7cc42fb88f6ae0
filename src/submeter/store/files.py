"""Tenants' files: a row for each, and its bytes wherever fsspec points."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import msgspec
from sqlalchemy import ColumnElement, Connection, delete, insert, select

from submeter.core.errors import Forbidden, NotFound
from submeter.core.jobs import File
from submeter.core.records import Tenant
from submeter.store.database import Database, Departed
from submeter.store.folders import Folders
from submeter.store.paging import Page
from submeter.store.room import check_room
from submeter.store.schema import files

CONTENT, TABLE = "content", "table"
"""The parts of a file. Only a dataset has the second."""
ADAPTER = "adapter"
"""The purpose of a custom model's files, which are reached only through the model."""
HOMES = "tuning"
"""It holds a folder for each unfinished fine-tuning job."""
_READ_BYTES = 4 * 2**20


class Strays:
    """What has no row may be on its way in, at this gateway or another. It is a stray if an hour passes."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since: dict[str, float] = {}

    def among(self, unclaimed: set[str]) -> set[str]:
        now = self._clock()
        self._since = {name: self._since.get(name, now) for name in unclaimed}
        return {name for name, since in self._since.items() if now - since >= 3600}


class FileStore:
    def __init__(self, database: Database, url: str, scratch: Path, clock: Callable[[], float]) -> None:
        self._database, self._scratch, self._clock = database, scratch, clock
        self.folders, self._strays = Folders(url), Strays(clock)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(0o700, parents=True)

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Path(folder)

    async def add(self, file: File, folder: Path, within: Tenant | None) -> None:
        """Stores the parts that `folder` holds. Adding an id again replaces it."""

        def record(connection: Connection) -> None:
            if within:
                check_room(connection, within, file.bytes, files)
            connection.execute(delete(files).where(files.c.id == file.id))
            connection.execute(insert(files), msgspec.structs.asdict(file))

        try:
            for part in folder.iterdir():
                await self.folders.put(part, file.id, part.name)
            await self._database.write(record, file.tenant_id)
        except Forbidden:
            await self.folders.remove(file.id)
            raise

    async def check_room(self, tenant: Tenant, size: int) -> None:
        await self._database.read(lambda connection: check_room(connection, tenant, size, files))

    async def adapters(self) -> set[str]:
        query = select(files.c.id).where(files.c.purpose == ADAPTER)
        return await self._database.read(lambda connection: set(connection.scalars(query)))

    async def get(self, tenant_id: str, file_id: str) -> File:
        for file in await self._select(tenant_id, Page(1), files.c.id == file_id):
            return file
        raise _missing(file_id)

    async def with_purpose(self, tenant_id: str, page: Page, purpose: str | None) -> list[File]:
        return await self._select(tenant_id, page, *([files.c.purpose == purpose] if purpose else []))

    async def read(self, file_id: str, part: str = CONTENT) -> AsyncIterator[bytes]:
        """It fails here, and not halfway through an answer, if the bytes cannot be had."""
        try:
            starts = range(0, await self.folders.size(file_id, part), _READ_BYTES)
        except FileNotFoundError:
            raise _missing(file_id) from None
        return (await self.folders.read(start, _READ_BYTES, file_id, part) for start in starts)

    @contextlib.asynccontextmanager
    async def fetched(self, file: File, part: str = CONTENT) -> AsyncIterator[Path]:
        """A local copy."""
        with self.workspace() as folder:
            try:
                await self.folders.get(folder / part, file.id, part)
            except FileNotFoundError:
                raise _missing(file.id) from None
            yield folder / part

    async def delete(self, file_id: str) -> None:
        await self._database.write(lambda connection: connection.execute(delete(files).where(files.c.id == file_id)))
        await self.folders.remove(file_id)

    async def sweep(self, departed: Departed) -> None:
        """Removes what has expired or lost its tenant, and bytes whose row a crash kept from being written."""
        stored = {name for name in await self.folders.names() if name.startswith("file-")}
        query = select(files.c.id, files.c.tenant_id, files.c.expires_at)
        rows = await self._database.read(lambda connection: connection.execute(query).all())
        gone = await departed({row.tenant_id for row in rows})
        dead = [row.id for row in rows if row.tenant_id in gone or (row.expires_at or math.inf) <= self._clock()]
        await self._database.erase(files.c.id, files.c.id.in_(dead[:10_000]))
        for file_id in self._strays.among(stored - {row.id for row in rows}).union(dead[:10_000]):
            await self.folders.remove(file_id)

    async def _select(self, tenant_id: str, page: Page, *which: ColumnElement[bool]) -> list[File]:
        live = (files.c.expires_at.is_(None) | (files.c.expires_at > self._clock())) & (files.c.purpose != ADAPTER)
        query = page.of(select(files).where(files.c.tenant_id == tenant_id, live, *which), files.c.id)
        return await self._database.read(
            lambda connection: [File(**row) for row in connection.execute(query).mappings()]
        )


def _missing(file_id: str) -> NotFound:
    return NotFound(f"There is no file `{file_id[:100]}`. `submeter files list` shows yours.", code="not_found")
