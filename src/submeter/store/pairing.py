"""A database and a file store belong together. The store holds a mark, whose name the database knows.

With another store, the database's own files would be missing, and its sweep would delete those that are there.
"""

import secrets
from pathlib import Path

from sqlalchemy import Connection, select, update

from submeter.core.errors import Conflict
from submeter.store.database import Database
from submeter.store.files import CONTENT, FileStore
from submeter.store.folders import Folders
from submeter.store.schema import files, installation

MARK = "installation-"
RESTORING = "unfinished-restore"
"""A note that stands in for the mark until a restore has committed. It holds the mark's name."""


def new_mark(installation_id: str) -> str:
    return f"{MARK}{installation_id}-{secrets.token_hex(4)}"


async def pair(database: Database, store: FileStore) -> str:
    """Marks a new store, and refuses a wrong one. Returns the installation's id."""
    own_id, mark = await database.read(lambda connection: connection.execute(select(installation)).one())
    a_file = await database.read(lambda connection: connection.scalar(select(files.c.id).limit(1)))
    names, where = await store.folders.names(), store.folders.url()
    if any(name.startswith(MARK) and not name.startswith(MARK + own_id) for name in names):
        raise Conflict(f"{where} holds the files of another database. Give another --files-url, or empty it.")
    if not mark and (not a_file or a_file in names):
        mark = await _offer(database, store, new_mark(own_id))
        names = await store.folders.names()
    if mark and mark not in names and RESTORING in names:
        with store.workspace() as folder:
            await store.folders.get(note := folder / RESTORING, RESTORING)
            if note.read_text() == mark:  # The restore was stopped just after its commit.
                await seal(store.folders, note, mark)
                names.add(mark)
    if mark not in names:
        raise Conflict(
            f"This database's files are not in {where}. Give every gateway the same --files-url. "
            f"To move them, copy all that is there{f', `{mark}` included' if mark else ''}."
        )
    return str(own_id)


async def seal(folders: Folders, note: Path, mark: str) -> None:
    """The last step of a restore."""
    await folders.put(note, mark)
    await folders.remove(RESTORING)


async def _offer(database: Database, store: FileStore, mark: str) -> str:
    """Of several gateways that start at once, the first is heard."""

    def work(connection: Connection) -> str:
        connection.execute(update(installation).where(installation.c.mark.is_(None)).values(mark=mark))
        return str(connection.scalar(select(installation.c.mark)))

    with store.workspace() as folder:
        (folder / CONTENT).write_text("Submeter\n")
        await store.folders.put(folder / CONTENT, mark)
    if (taken := await database.write(work)) != mark:
        await store.folders.remove(mark)
    return taken
