"""Conversations and their items."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, func, insert, select, update

from submeter.core.errors import InvalidRequest, NotFound
from submeter.core.items import Item
from submeter.core.records import Tenant
from submeter.core.requests import MAX_BODY_BYTES
from submeter.store import claims
from submeter.store.database import Database, Departed, Rows
from submeter.store.room import check_room
from submeter.store.schema import conversations, messages

RETENTION_S = 30 * 86_400


@dataclass(frozen=True)
class Conversation:
    id: str
    created_at: float
    metadata: dict[str, str]
    items: dict[int, Item]
    """In order, by a number that is never reused."""


@dataclass(frozen=True)
class ConversationStore:
    database: Database
    gateway: str
    clock: Callable[[], float]

    async def create(self, tenant: Tenant, metadata: dict[str, str], opening: list[Item]) -> Conversation:
        name, now = f"conv_{secrets.token_hex(16)}", self.clock()

        def work(connection: Connection) -> Conversation:
            check_room(connection, tenant, len(msgspec.json.encode(opening)), conversations)
            row = {"id": name, "tenant_id": tenant.id, "created_at": now, "used_at": now, "metadata": metadata}
            connection.execute(insert(conversations), row | {"bytes": len(msgspec.json.encode(metadata))})
            _append(connection, name, opening)
            return self._load(connection, tenant.id, name)

        return await self.database.write(work, tenant.id)

    async def get(self, tenant_id: str, name: str) -> Conversation:
        return await self.database.read(lambda connection: self._load(connection, tenant_id, name))

    async def change(self, tenant_id: str, name: str, added: list[Item], **fields: Any) -> None:
        """It counts as a use."""
        await self.database.write(
            lambda connection: self._change(connection, tenant_id, name, added, **fields), tenant_id
        )

    async def begin_turn(self, tenant: Tenant, name: str) -> Conversation | None:
        """None if another gateway has a turn under way. Otherwise `end_turn` must follow."""
        claim = _claim(tenant.id, name)

        def work(connection: Connection) -> Conversation | None:
            check_room(connection, tenant, 0)
            conversation = self._load(connection, tenant.id, name)
            return conversation if claims.take(connection, claim, self.gateway) else None

        return await self.database.write(work, claim)

    async def end_turn(self, tenant_id: str, name: str) -> None:
        claim = _claim(tenant_id, name)
        await self.database.write(lambda connection: claims.release(connection, claim, self.gateway), claim)

    async def add(self, tenant: Tenant, name: str, added: list[Item]) -> None:
        """Unlike a turn, which is paid for by the time it is kept, these must fit."""

        def work(connection: Connection) -> None:
            check_room(connection, tenant, len(msgspec.json.encode(added)))
            self._change(connection, tenant.id, name, added)
            size = select(conversations.c.bytes).where(conversations.c.id == name)
            if connection.execute(size).scalar_one() > MAX_BODY_BYTES:
                raise InvalidRequest("This conversation would be over 32 MiB. Start another.", param="items")

        await self.database.write(work, tenant.id)

    async def remove(self, name: str, number: int) -> None:
        def shrink(connection: Connection, gone: Rows) -> None:
            _grow(connection, name, -sum(size for (size,) in gone))

        await self.database.erase(messages.c.id, messages.c.id == number, shrink, func.length(messages.c.body))

    async def delete(self, tenant_id: str, name: str) -> None:
        if not await self.database.erase(conversations.c.id, self._live(tenant_id, name)):
            raise _missing(name)

    async def sweep(self, departed: Departed) -> None:
        """Removes what has expired or has lost its tenant."""
        gone = await departed(await self.database.distinct(conversations.c.tenant_id))
        expired = conversations.c.used_at <= self.clock() - RETENTION_S
        await self.database.erase(conversations.c.id, expired | conversations.c.tenant_id.in_(gone))

    def _change(self, connection: Connection, tenant_id: str, name: str, added: list[Item], **fields: Any) -> None:
        statement = update(conversations).where(self._live(tenant_id, name))
        if not connection.execute(statement.values(used_at=self.clock(), **fields)).rowcount:
            raise _missing(name)
        _append(connection, name, added)

    def _live(self, tenant_id: str, name: str) -> ColumnElement[bool]:
        recent = conversations.c.used_at > self.clock() - RETENTION_S
        return (conversations.c.id == name) & (conversations.c.tenant_id == tenant_id) & recent

    def _load(self, connection: Connection, tenant_id: str, name: str) -> Conversation:
        row = connection.execute(select(conversations).where(self._live(tenant_id, name))).first()
        if row is None:
            raise _missing(name)
        said = connection.execute(select(messages).where(messages.c.conversation_id == name).order_by(messages.c.id))
        history = {each.id: msgspec.json.decode(each.body, type=Item) for each in said}
        return Conversation(name, row.created_at, row.metadata, history)


def _claim(tenant_id: str, name: str) -> str:
    """The name is whatever the client sent, and must not reach the claim on a batch or on another tenant's turn."""
    return f"{tenant_id}/{name}"


def _append(connection: Connection, name: str, added: list[Item]) -> None:
    if rows := [{"conversation_id": name, "body": msgspec.json.encode(item)} for item in added]:
        connection.execute(insert(messages), rows)
        _grow(connection, name, sum(len(row["body"]) for row in rows))


def _grow(connection: Connection, name: str, size: int) -> None:
    connection.execute(
        update(conversations).where(conversations.c.id == name).values(bytes=conversations.c.bytes + size)
    )


def _missing(name: str) -> NotFound:
    message = f"There is no conversation `{name[:100]}`. One is kept for 30 days from its last use. Start another."
    return NotFound(message, code="conversation_not_found", param="conversation")
