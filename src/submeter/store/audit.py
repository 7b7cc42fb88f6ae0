"""The audit log: every change, and who made it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sqlalchemy import Connection, insert, select

from submeter.core.catalog import Change
from submeter.core.records import OPERATOR, LimitRequest, Tenant
from submeter.store.database import Database
from submeter.store.schema import audit

MAX_VALUE_CHARACTERS = 10_000
"""A list of keywords may be fifty times as long, and a page of the log holds hundreds of values."""


class Deed(NamedTuple):
    at: float
    actor: str
    action: str
    kind: str
    name: str
    tenant_id: str
    tenant: str | None
    """Whose thing was changed; None for the operator's."""
    fields: dict[str, list[Any]]
    """Each with its old and its new value."""


def write_deeds(connection: Connection, deeds: Iterable[Deed]) -> None:
    rows = [
        deed._asdict() | {"fields": {name: list(map(_clipped, pair)) for name, pair in deed.fields.items()}}
        for deed in deeds
    ]
    if rows:
        connection.execute(insert(audit), rows)


def write_changes(
    connection: Connection, changes: list[Change], actor: str, now: float, tenant_id_of: Callable[[str], str]
) -> None:
    """Call it in the transaction that makes the changes. `tenant_id_of` must know tenants that they add or delete."""
    deeds = []
    for change in changes:
        before, record, described = change.before, change.record, change.describe()
        tenant = described["tenant"] = record.name if isinstance(record, Tenant) else record.owner
        if isinstance(before, LimitRequest) and isinstance(record, LimitRequest) and before.state != record.state:
            described["fields"] |= {"state": [before.state, record.state], "note": [before.note, record.note]}
        if described["fields"] or described["action"] != "update":
            deeds.append(Deed(now, actor, tenant_id=tenant_id_of(tenant) if tenant else OPERATOR, **described))
    write_deeds(connection, deeds)


async def read_deeds(database: Database, tenant_id: str | None, before: int | None, count: int) -> list[dict[str, Any]]:
    """Newest first. With no tenant, everyone's."""
    query = select(*(column for column in audit.c if column is not audit.c.tenant_id))
    if tenant_id:
        query = query.where(audit.c.tenant_id == tenant_id)
    if before is not None:
        query = query.where(audit.c.id < before)
    query = query.order_by(audit.c.id.desc()).limit(count)
    rows = await database.read(lambda connection: connection.execute(query).mappings().all())
    return [dict(row) | {"at": int(row["at"])} for row in rows]


def _clipped(value: object) -> object:
    if isinstance(value, str) and len(value) > MAX_VALUE_CHARACTERS:
        return f"{value[:MAX_VALUE_CHARACTERS]}... ({len(value):,} characters)"
    return value
