"""Takes a tenant's file in. A dataset is read at once, so that a fault in it is heard of at once."""

import asyncio
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from submeter import tables
from submeter.core.errors import InvalidRequest, TooLarge
from submeter.core.jobs import MAX_FILE_BYTES, File, new_id
from submeter.core.records import Tenant
from submeter.core.turns import Turns
from submeter.store.files import CONTENT, TABLE, FileStore
from submeter.store.paging import Page
from submeter.store.room import MAX_FILES

PURPOSES = ("batch", "dataset", "fine-tune", "user_data")
MAX_WAIT_S = 600


class Uploads:
    def __init__(self, store: FileStore, clock: Callable[[], float]) -> None:
        self.store, self._clock = store, clock
        self._converting = Turns("datasets' uploads", MAX_WAIT_S)

    async def add(self, tenant: Tenant, data: IO[bytes], filename: str, purpose: str, lifetime_s: int | None) -> File:
        if purpose not in PURPOSES:
            raise InvalidRequest(f"`purpose` must be one of {', '.join(PURPOSES)}.", param="purpose")
        filename = PurePosixPath(filename.replace("\\", "/")).name[-255:] or "upload"
        with self.store.workspace() as folder:
            size = await asyncio.to_thread(_save, data, folder / CONTENT)
            if size > MAX_FILE_BYTES:
                raise TooLarge(f"A file may have {MAX_FILE_BYTES >> 20} MB. Split it.", param="file")
            now = int(self._clock())
            file = File(
                id=new_id("file-"), tenant_id=tenant.id, filename=filename, purpose=purpose, bytes=size, created_at=now
            )
            file.expires_at = lifetime_s and now + lifetime_s
            if purpose == "dataset":
                async with self._converting.take(tenant):
                    read = await asyncio.to_thread(tables.convert, folder / CONTENT, filename, folder / TABLE)
                file.dataset = {
                    "name": Path(filename).stem,
                    "columns": read.columns,
                    "rows": read.rows,
                    "notes": read.notes,
                }
            await self.store.add(file, folder, tenant)
        return file

    async def dataset(self, tenant: Tenant, name: str, file_id: str | None) -> File:
        """The one with the id, or else the newest that goes by the name, with or without its suffix."""
        owned = await self.store.with_purpose(tenant.id, Page(MAX_FILES), "dataset")
        for file in owned:
            names = (tables.fold(file.filename), tables.fold(Path(file.filename).stem))
            if file.id == file_id if file_id else tables.fold(name) in names:
                return file
        known = ", ".join(dict.fromkeys(Path(file.filename).stem for file in owned[:20])) or "none"
        message = f"There is no dataset `{name[:100]}`. You have {known}. Upload one with the purpose `dataset`."
        raise InvalidRequest(message, code="dataset_not_found", param="query")


def _save(data: IO[bytes], path: Path) -> int:
    """Stops once it is past the limit, since the source may still be growing."""
    with path.open("wb") as file:
        while file.tell() <= MAX_FILE_BYTES and (piece := data.read(2**20)):
            file.write(piece)
        return file.tell()
