"""Fills an empty installation from a backup.

The database gets its schema and its rows in one transaction, which commits last. Until then the file store has a note
that says that what is in it may be thrown away.
"""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from zipfile import ZipFile

from alembic import command
from sqlalchemy import Connection, inspect, select, update

from submeter.core.errors import Conflict, InvalidRequest, Unavailable
from submeter.store.backup.archive import Manifest, file_entry, opened, table_entry
from submeter.store.backup.tables import load, migrations, reflect, transaction
from submeter.store.backup.transfers import for_each
from submeter.store.files import HOMES
from submeter.store.folders import Folders
from submeter.store.pairing import MARK, RESTORING, new_mark, seal
from submeter.store.schema import installation


def restore(path: Path, database_url: str, files_url: str, scratch: Path) -> Manifest:
    """`scratch` is a folder with room for a few files."""
    folders = Folders(files_url)
    with opened(path) as (archive, manifest), transaction(database_url, writing=True) as connection:
        config = migrations(connection, manifest.revision, "This backup")
        if inspect(connection).get_table_names():
            raise Conflict("The database is not empty. Give a new --data-dir, or the --database-url of a new database.")
        _make_room(folders)
        command.upgrade(config, manifest.revision)
        _load_all(connection, archive, manifest)
        command.upgrade(config, "head")
        mark = new_mark(connection.execute(select(installation.c.id)).scalar_one())
        connection.execute(update(installation).values(mark=mark))
        (note := scratch / "note").write_text(mark)
        asyncio.run(folders.put(note, RESTORING))
        try:
            _put_all(folders, archive, manifest.files, scratch)
        except BaseException:
            with contextlib.suppress(Unavailable):  # The note stays, since some S3 servers list emptied folders.
                _make_room(folders)
            raise
    asyncio.run(seal(folders, note, mark))
    return manifest


def _make_room(folders: Folders) -> None:
    """Clears what an unfinished restore left. Files that a server has ever used have its mark, and are refused."""
    names = asyncio.run(folders.names())
    ours = {name for name in names if name == HOMES or name.startswith("file-")}
    if any(name.startswith(MARK) for name in names) or (ours and RESTORING not in names):
        raise Conflict(f"{folders.url()} holds the files of an installation. Give another --files-url, or empty it.")
    for_each(ours, folders.remove)


def _load_all(connection: Connection, archive: ZipFile, manifest: Manifest) -> None:
    tables = reflect(connection)
    for name, contents in manifest.tables.items():
        if name not in tables or set(contents.columns) != set(tables[name].columns.keys()):
            raise InvalidRequest(
                f"The backup's table `{name[:100]}` is not one that Submeter makes. "
                "Back up a database that holds nothing else."
            )
    for name, table in tables.items():
        if listed := manifest.tables.get(name):
            with archive.open(table_entry(name)) as lines, contextlib.suppress(ValueError, TypeError):
                if load(connection, table, listed.columns, lines) == listed.rows:
                    continue
            raise InvalidRequest(f"The backup's table `{name}` is damaged. Use another copy.")


def _put_all(folders: Folders, archive: ZipFile, paths: Iterable[str], scratch: Path) -> None:
    async def one(path: str) -> None:
        with tempfile.NamedTemporaryFile(dir=scratch) as copy, archive.open(file_entry(path)) as entry:
            shutil.copyfileobj(entry, copy)
            copy.flush()
            await folders.put(Path(copy.name), path)

    for_each(paths, one)
