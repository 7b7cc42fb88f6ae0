"""A tenant's storage limits."""

from sqlalchemy import Connection, Table, func, select

from submeter.core.errors import Forbidden
from submeter.core.records import Tenant
from submeter.store.schema import batches, conversations, files, response_totals

MAX_FILES = 10_000
MAX_CONVERSATIONS = 100_000


def check_room(connection: Connection, tenant: Tenant, size: int, adding: Table | None = None) -> None:
    """`adding` is `files` or `conversations`, if there will be one more of them."""
    if adding is not None:
        most = MAX_FILES if adding is files else MAX_CONVERSATIONS
        if connection.execute(select(func.count()).where(adding.c.tenant_id == tenant.id)).scalar_one() >= most:
            message = f"Your tenant has {most:,} {adding.name}, which is the limit. Delete some."
            raise Forbidden(message, code="storage_limit_exceeded")
    *others, in_responses = (
        connection.execute(select(func.sum(column)).where(column.table.c.tenant_id == tenant.id)).scalar() or 0
        for column in (files.c.bytes, batches.c.held_bytes, conversations.c.bytes, response_totals.c.bytes)
    )
    if (used := sum(others) + in_responses) + size > tenant.storage_mb * 2**20:
        raise Forbidden(
            f"Your tenant stores {used / 2**20:,.1f} MB, and needs {size / 2**20:,.1f} MB more. Its limit is "
            f"{tenant.storage_mb:,} MB. Delete some files or conversations, or ask the operator for more."
            + (f" Responses take {in_responses / 2**20:,.1f} MB: `store: false` keeps none." if in_responses else ""),
            code="storage_limit_exceeded",
        )
