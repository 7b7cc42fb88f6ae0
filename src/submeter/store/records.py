"""Reads and writes records."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from submeter.core.catalog import Change
from submeter.core.records import KINDS, Record
from submeter.store.audit import write_changes
from submeter.store.database import Database
from submeter.store.schema import records, revisions, touched

_LATEST = select(func.coalesce(func.max(revisions.c.revision), 0))


class Update(NamedTuple):
    revision: int
    records: list[Record]
    deleted_ids: set[str]


class RecordStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def since(self, revision: int) -> Update:
        """What has changed after that revision."""

        def work(connection: Connection) -> Update:
            if (latest := connection.execute(_LATEST).scalar_one()) == revision:
                return Update(latest, [], set())
            ids = select(touched.c.record_id).where(touched.c.revision > revision)
            rows = connection.execute(select(records).where(records.c.id.in_(ids)) if revision else select(records))
            found = [KINDS[row.kind].model_validate_json(row.body) for row in rows]
            deleted = set(connection.scalars(ids) if revision else ()) - {record.id for record in found}
            return Update(latest, sorted(found, key=lambda record: record.created_at), deleted)

        return await self._database.read(work, urgent=True)

    async def commit(
        self, revision: int, changes: list[Change], actor: str, now: float, tenant_id_of: Callable[[str], str]
    ) -> bool:
        """All the changes or none. False if another gateway has made this revision first."""

        def work(connection: Connection) -> bool:
            if connection.scalar(_LATEST) != revision - 1:
                return False
            described = [change.describe() for change in changes]
            connection.execute(insert(revisions).values(revision=revision, at=now, actor=actor, changes=described))
            write_changes(connection, changes, actor, now, tenant_id_of)
            ids = {change.record.id for change in changes}
            connection.execute(insert(touched), [{"revision": revision, "record_id": each} for each in ids])
            for change in changes:
                connection.execute(delete(records).where(records.c.id == change.record.id))
                if record := change.after:
                    row = {"id": record.id, "kind": record.noun, "body": record.model_dump_json()}
                    connection.execute(insert(records), row)
            return True

        return await self._database.write(work, "records")
