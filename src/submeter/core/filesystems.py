"""How folders and buckets are opened, by the server and by its workers."""

from typing import Any

from fsspec.core import url_to_fs

_S3 = {"use_listings_cache": False, "config_kwargs": {"connect_timeout": 3, "retries": {"max_attempts": 1}}}


def is_url(folder: str) -> bool:
    return "://" in folder


def open_folder(url: str) -> tuple[Any, str]:
    """An fsspec file system, and the folder's path on it."""
    files, root = url_to_fs(url, **_S3 if url.startswith("s3://") else {"auto_mkdir": True})
    return files, root.rstrip("/")
