"""Stored responses. Each holds only its own turn and names the one before it, so a chain grows linearly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import CTE, ColumnElement, Connection, Row, insert, literal, select, update

from submeter.core.errors import InvalidRequest, NotFound
from submeter.core.items import Item
from submeter.core.records import Tenant
from submeter.store.conversations import RETENTION_S
from submeter.store.database import Database, Departed, Rows
from submeter.store.room import check_room
from submeter.store.schema import response_totals, responses

_SIZE = responses.c["tenant_id", "bytes"]


@dataclass(frozen=True)
class StoredResponse:
    id: str
    previous_id: str | None
    conversation_id: str | None
    input: list[Item]
    output: list[Item]
    body: bytes
    """As its client was given it."""


@dataclass(frozen=True)
class ResponseStore:
    database: Database
    clock: Callable[[], float]

    async def check_room(self, tenant: Tenant, size: int) -> None:
        await self.database.read(lambda connection: check_room(connection, tenant, size))

    async def add(self, tenant_id: str, response: StoredResponse) -> None:
        """It counts as a use of every response that it goes on from."""
        texts = {name: msgspec.json.encode(getattr(response, name)) for name in ("input", "output")}
        size = len(response.body) + sum(map(len, texts.values()))
        row = vars(response) | texts | {"tenant_id": tenant_id, "used_at": self.clock(), "bytes": size}

        def work(connection: Connection) -> None:
            if response.previous_id:
                earlier = responses.c.id.in_(select(self._chain(tenant_id, response.previous_id).c.id))
                connection.execute(update(responses).where(earlier).values(used_at=row["used_at"]))
            connection.execute(insert(responses), row)
            _count(connection, tenant_id, size)

        await self.database.write(work, tenant_id)

    async def body(self, tenant_id: str, name: str) -> bytes:
        query = select(responses.c.body).where(self._live(tenant_id, name))
        body: bytes | None = await self.database.read(lambda connection: connection.scalar(query))
        if body is None:
            raise _missing(name)
        return body

    async def history(self, tenant_id: str, name: str) -> list[Item]:
        """Everything up to the end of this response, for another to go on from."""

        def work(connection: Connection) -> list[Item]:
            turns = self._turns(connection, tenant_id, name, "previous_response_id")
            if talk := turns[0].conversation_id:
                message = f"`{name}` is a turn of a conversation. Send `conversation: {talk}` instead."
                raise InvalidRequest(message, param="previous_response_id")
            return _items([text for turn in turns for text in (turn.input, turn.output)])

        return await self.database.read(work)

    async def input(self, tenant_id: str, name: str) -> list[Item]:
        def work(connection: Connection) -> list[Item]:
            turns = self._turns(connection, tenant_id, name)
            return _items([text for turn in turns for text in (turn.input, turn.output)][:-1])

        return await self.database.read(work)

    async def delete(self, tenant_id: str, name: str) -> None:
        if not await self.database.erase(responses.c.id, self._live(tenant_id, name), _uncount, *_SIZE):
            raise _missing(name)

    async def sweep(self, departed: Departed) -> None:
        """Removes what has expired or has lost its tenant."""
        await self.database.erase(responses.c.id, responses.c.used_at <= self.clock() - RETENTION_S, _uncount, *_SIZE)
        if gone := await departed(await self.database.distinct(response_totals.c.tenant_id)):
            await self.database.erase(responses.c.id, responses.c.tenant_id.in_(gone))
            await self.database.erase(response_totals.c.tenant_id, response_totals.c.tenant_id.in_(gone))

    def _live(self, tenant_id: str, name: str | ColumnElement[str]) -> ColumnElement[bool]:
        recent = responses.c.used_at > self.clock() - RETENTION_S
        return (responses.c.id == name) & (responses.c.tenant_id == tenant_id) & recent

    def _chain(self, tenant_id: str, name: str) -> CTE:
        links = (responses.c.id, responses.c.previous_id)
        last = select(*links, literal(0).label("age")).where(self._live(tenant_id, name))
        chain = last.cte(recursive=True, nesting=True)
        return chain.union_all(select(*links, chain.c.age + 1).where(self._live(tenant_id, chain.c.previous_id)))

    def _turns(self, connection: Connection, tenant_id: str, name: str, param: str | None = None) -> list[Row[Any]]:
        """Oldest first. A chain with a link missing is an error, and never a shorter history."""
        chain = self._chain(tenant_id, name)
        query = select(*responses.c["previous_id", "conversation_id", "input", "output"])
        turns = list(connection.execute(query.join(chain, chain.c.id == responses.c.id).order_by(chain.c.age.desc())))
        if not turns:
            raise _missing(name, param)
        if lost := turns[0].previous_id:
            message = f"`{name}` goes on from `{lost}`, which was deleted. Send the whole history as `input`."
            raise NotFound(message, code="response_not_found", param=param)
        return turns


def _items(texts: list[bytes]) -> list[Item]:
    return [item for text in texts for item in msgspec.json.decode(text, type=list[Item])]


def _count(connection: Connection, tenant_id: str, size: int) -> None:
    total = update(response_totals).where(response_totals.c.tenant_id == tenant_id)
    if not connection.execute(total.values(bytes=response_totals.c.bytes + size)).rowcount:
        connection.execute(insert(response_totals), {"tenant_id": tenant_id, "bytes": size})


def _uncount(connection: Connection, gone: Rows) -> None:
    for tenant_id in sorted({row.tenant_id for row in gone}):
        _count(connection, tenant_id, -sum(row.bytes for row in gone if row.tenant_id == tenant_id))


def _missing(name: str, param: str | None = None) -> NotFound:
    message = (
        f"There is no response `{name[:100]}`. One is kept for 30 days from its last use, unless `store` is false."
    )
    return NotFound(f"{message} Send the whole history as `input`.", code="response_not_found", param=param)
