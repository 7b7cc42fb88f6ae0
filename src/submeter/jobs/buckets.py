"""Training files in the operator's bucket or folder. A tenant reaches only what is under its own name."""

import asyncio
import contextlib
import errno
import os
import re
import stat
from collections.abc import AsyncIterator, Iterator
from typing import IO

from submeter.core.errors import Forbidden, InvalidRequest, NotFound, TooLarge
from submeter.core.jobs import MAX_FILE_BYTES, File
from submeter.core.records import Tenant
from submeter.jobs.uploads import Uploads
from submeter.store.folders import Folders

_MAX_URL = 900
_READ_BYTES = 8 * 2**20
_SPECIAL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff*?\[\]\\%#]|::")
"""Each means something to fsspec, to S3 or to a proxy on the way."""
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES, errno.ENXIO)


class Bucket:
    """A URL is judged by its text before anything is looked up, so a refusal says nothing of what exists."""

    def __init__(self, url: str | None, tenant: Tenant, uploads: Uploads) -> None:
        if not url:
            raise InvalidRequest("This server has no bucket of training files. Upload the file.", code="no_bucket")
        self._folders, self._tenant, self._uploads = Folders(url), tenant, uploads
        own, kept = f"{self._folders.url(tenant.name)}/", f"{uploads.store.folders.url()}/"
        if own.startswith(kept) or kept.startswith(own):
            raise Forbidden("The bucket overlaps the server's own files. Ask the operator to keep the two apart.")
        self.url = own if self._folders.remote else f"file://{own}"

    async def urls(self, folder: str | None) -> list[str]:
        """The objects and folders directly in that folder, or else in the tenant's own."""
        folder = (folder or self.url).removesuffix("/")
        parts = [self._tenant.name] if f"{folder}/" == self.url else self._parts(folder)
        if self._folders.remote:
            names = await self._folders.names(*parts)
        else:
            names = await asyncio.to_thread(self._local_names, parts)
        return [f"{folder}/{name}" for name in sorted(names)]

    async def take(self, url: str) -> File:
        """Makes a file of the tenant's from the object, as an upload would."""
        parts = self._parts(url)
        try:
            async with (self._remote if self._folders.remote else self._local)(parts) as data:
                return await self._uploads.add(self._tenant, data, parts[-1], "fine-tune", None)
        except FileNotFoundError:
            message = (
                f"There is no readable file at {url}. `submeter files bucket` shows yours. Links are not followed."
            )
            raise NotFound(message, code="not_found", param="training_file") from None

    def _parts(self, url: str) -> list[str]:
        if not url.startswith(self.url):
            raise Forbidden(f"Your tenant can read only what is under {self.url}.", code="outside_prefix")
        path = url.removeprefix(self.url)
        if len(url) > _MAX_URL or _SPECIAL.search(path) or {"", ".", ".."} & set(path.split("/")):
            raise InvalidRequest(
                f"Write the name in full and unencoded, in {_MAX_URL} characters or fewer, with no part that is empty, "
                r"`.` or `..`. Rename an object whose name has any of * ? [ ] \ % # or `::`.",
                code="invalid_url",
            )
        return [self._tenant.name, *path.split("/")]

    async def _admit(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise TooLarge(f"A training file may have {MAX_FILE_BYTES >> 20} MB. Use fewer examples.")
        await self._uploads.store.check_room(self._tenant, size)

    @contextlib.asynccontextmanager
    async def _remote(self, parts: list[str]) -> AsyncIterator[IO[bytes]]:
        """No more is read than was admitted, even if the object is replaced meanwhile."""
        await self._admit(size := await self._folders.size(*parts))
        with self._uploads.store.workspace() as folder, (folder / "object").open("w+b") as copy:
            for start in range(0, size, _READ_BYTES):
                data = await self._folders.read(start, min(_READ_BYTES, size - start), *parts)
                await asyncio.to_thread(copy.write, data)
            copy.seek(0)
            yield copy

    @contextlib.asynccontextmanager
    async def _local(self, parts: list[str]) -> AsyncIterator[IO[bytes]]:
        with self._descend(parts) as descriptor:
            if not stat.S_ISREG((about := os.fstat(descriptor)).st_mode):
                raise FileNotFoundError
            await self._admit(about.st_size)
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                yield file

    def _local_names(self, parts: list[str]) -> set[str]:
        try:
            with self._descend(parts) as descriptor, os.scandir(descriptor) as entries:
                return {each.name for each in entries if not (each.is_symlink() or _SPECIAL.search(each.name))}
        except FileNotFoundError, NotADirectoryError:
            return set()

    @contextlib.contextmanager
    def _descend(self, parts: list[str]) -> Iterator[int]:
        """Opens each part from the one before, so that no link is followed, even one that is put there meanwhile."""
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, descriptor := os.open(self._folders.url() or "/", os.O_DIRECTORY))
                for part in parts:
                    descriptor = os.open(part, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
                    stack.callback(os.close, descriptor)
            except OSError as error:
                raise FileNotFoundError if error.errno in _ABSENT else error from None
            yield descriptor
