"""Folders of files, on this machine or in a bucket."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from submeter.core.errors import InvalidRequest, Unavailable, needs_extra
from submeter.core.filesystems import open_folder

log = logging.getLogger(__name__)


class Folders:
    """Every path is relative to the root, in parts."""

    def __init__(self, url: str) -> None:
        if (scheme := urlsplit(url).scheme) not in ("", "file", "s3"):
            raise InvalidRequest(f"Files cannot be kept at a `{scheme}` URL. Give a folder, or s3://BUCKET/PREFIX.")
        self.remote = scheme == "s3"
        with needs_extra("cluster", "S3"):
            self._fs, self._root = open_folder(url)

    def url(self, *parts: str) -> str:
        """A plain path, if it is on this machine."""
        return "s3://" * self.remote + self._path(*parts)

    async def names(self, *parts: str) -> set[str]:
        with contextlib.suppress(FileNotFoundError):
            listed: list[str] = await self._do(lambda: self._fs.ls(self._path(*parts), detail=False))
            return {path.rstrip("/").rpartition("/")[2] for path in listed if path.rstrip("/") != self._path(*parts)}
        return set()

    async def size(self, *parts: str) -> int:
        about = await self._do(self._fs.info, self._path(*parts))
        if about["type"] != "file":
            raise FileNotFoundError
        return int(about["size"])

    async def put(self, source: Path, *parts: str) -> None:
        try:
            await self._do(self._fs.put_file, str(source), self._path(*parts))
        except FileNotFoundError as error:  # The bucket is missing.
            raise _unreachable(error) from None

    async def get(self, target: Path, *parts: str) -> None:
        await self._do(self._fs.get_file, self._path(*parts), str(target))

    async def read(self, start: int, count: int, *parts: str) -> bytes:
        data: bytes = await self._do(lambda: self._fs.cat_file(self._path(*parts), start=start, end=start + count))
        return data

    async def remove(self, *parts: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self._do(lambda: self._fs.rm(self._path(*parts), recursive=True))

    async def _do(self, work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return await asyncio.to_thread(work, *arguments)
        except FileNotFoundError:
            raise
        except Exception as error:
            raise _unreachable(error) from None

    def _path(self, *parts: str) -> str:
        return "/".join([self._root, *parts])


def _unreachable(error: Exception) -> Unavailable:
    log.error("The file store failed: %r", error)
    message = "The file store is full or cannot be reached. Try again shortly."
    return Unavailable(message, code="store_unavailable", retry_after_s=1)
