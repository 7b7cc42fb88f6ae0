"""The durable queue: batches, their lines, and the answers so far."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import msgspec
from sqlalchemy import Connection, Select, case, delete, func, insert, select, update

from submeter.core.errors import NotFound, RateLimited, Unavailable
from submeter.core.jobs import Batch, Line, Totals
from submeter.core.records import Tenant
from submeter.core.usage import Answer
from submeter.store import claims
from submeter.store.database import Database, Departed, Rows
from submeter.store.paging import Page
from submeter.store.room import check_room
from submeter.store.schema import answers, batches, files, lines

MAX_UNFINISHED_PER_TENANT = 100
MAX_KEPT_PER_TENANT = 10_000
PAGE_BYTES = 2**20
_PAGE_ROWS = 500
_JOINED = lines.outerjoin(answers, (answers.c.batch_id == lines.c.batch_id) & (answers.c.number == lines.c.number))
_TOTALS = select(
    func.count(case((answers.c.ok, 1))),
    func.count(case((~answers.c.ok, 1))),
    *(func.coalesce(func.sum(column), 0) for column in (answers.c.prompt_tokens, answers.c.completion_tokens)),
)


class Reassigned(Unavailable):
    def __init__(self) -> None:
        super().__init__("Another gateway has taken this batch over.", retry_after_s=1)


class BatchStore:
    """Only the gateway that has claimed a batch can change it, so one that was taken for dead does no harm."""

    def __init__(self, database: Database, gateway: str) -> None:
        self._database, self._gateway = database, gateway

    async def add(self, batch: Batch, tenant: Tenant, size: int) -> None:
        def work(connection: Connection) -> None:
            check_room(connection, tenant, size, files)  # Its output will be one.
            open_ones = select(func.count()).where(batches.c.tenant_id == tenant.id, batches.c.held_bytes > 0)
            if connection.execute(open_ones).scalar_one() >= MAX_UNFINISHED_PER_TENANT:
                message = f"A tenant may have {MAX_UNFINISHED_PER_TENANT} unfinished batches. Wait, or cancel one."
                raise RateLimited(message, code="too_many_batches")
            row = {
                "id": batch.id,
                "tenant_id": tenant.id,
                "held_bytes": max(size, 1),
                "body": msgspec.json.encode(batch),
            }
            connection.execute(insert(batches), row)
            claims.take(connection, batch.id, self._gateway)
            own = select(batches.c.id).where(batches.c.tenant_id == tenant.id).order_by(batches.c.id.desc())
            connection.execute(
                delete(batches).where(batches.c.id.in_(own.offset(MAX_KEPT_PER_TENANT)), batches.c.held_bytes == 0)
            )

        await self._database.write(work, tenant.id)

    async def add_lines(self, batch_id: str, page: list[Line]) -> None:
        rows = [line._asdict() | {"batch_id": batch_id} for line in page]
        await self._write(batch_id, lambda connection: connection.execute(insert(lines), rows))

    async def replace(self, batch: Batch) -> None:
        statement = update(batches).where(batches.c.id == batch.id).values(body=msgspec.json.encode(batch))
        await self._write(batch.id, lambda connection: connection.execute(statement))

    async def edit(self, batch_id: str, change: Callable[[Batch], None]) -> Batch:
        return await self._write(batch_id, lambda connection: _edit(connection, batch_id, change))

    async def interrupt(self, batch_id: str, change: Callable[[Batch], None]) -> Batch:
        """An edit by any gateway. If the status changes, the batch is taken from whichever has it."""

        def work(connection: Connection) -> Batch:
            def watched(batch: Batch) -> None:
                before = batch.status
                change(batch)
                if batch.status != before:
                    claims.revoke(connection, batch_id)

            return _edit(connection, batch_id, watched)

        return await self._database.write(work, batch_id)

    async def check_claim(self, batch_id: str) -> None:
        await self._write(batch_id, lambda _: None)

    async def claim(self, batch_id: str) -> bool:
        return await self._database.write(lambda connection: claims.take(connection, batch_id, self._gateway), batch_id)

    async def unfinished(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those that no living gateway has, and those that this one has. Each maps a batch to its tenant."""
        query = select(batches.c.id, batches.c.tenant_id).where(batches.c.held_bytes > 0).order_by(batches.c.id)
        free = query.where(batches.c.id.not_in(claims.claimed()))
        own = query.where(batches.c.id.in_(claims.claimed(self._gateway)))
        return await self._database.read(
            lambda connection: (dict(connection.execute(free).all()), dict(connection.execute(own).all()))
        )

    async def get(self, tenant_id: str, batch_id: str) -> Batch:
        for batch in await self._counted(
            select(batches.c.body).where(batches.c.id == batch_id, batches.c.tenant_id == tenant_id)
        ):
            return batch
        raise NotFound(f"There is no batch `{batch_id[:100]}`. `submeter batch list` shows yours.", code="not_found")

    async def of_tenant(self, tenant_id: str, page: Page) -> list[Batch]:
        return await self._counted(
            page.of(select(batches.c.body).where(batches.c.tenant_id == tenant_id), batches.c.id)
        )

    async def unfinished_of(self, tenant_id: str) -> list[Batch]:
        return await self._counted(
            select(batches.c.body).where(batches.c.tenant_id == tenant_id, batches.c.held_bytes > 0)
        )

    async def unanswered(self, batch_id: str, after: int) -> list[Line]:
        query = select(lines.c.number, lines.c.label, lines.c.body).where(answers.c.number.is_(None))
        return [Line(*row) for row in await self._page(query, batch_id, after)]

    async def outcomes(self, batch_id: str, after: int) -> Rows:
        """Each line's number and label, and whether its answer is good and what it is, or None twice."""
        return await self._page(select(lines.c.number, lines.c.label, answers.c.ok, answers.c.body), batch_id, after)

    async def refuse(self, answer: Answer) -> None:
        """A good answer is written by the ledger, with its charge."""
        statement = self._database.dialect.insert(answers).on_conflict_do_nothing()
        await self._write(answer.batch_id, lambda connection: connection.execute(statement, answer._asdict()))

    async def clear(self, batch_id: str, *, forget: bool = False) -> None:
        await self.check_claim(batch_id)
        for table in (lines, answers):
            await self._database.erase(table.c.number, table.c.batch_id == batch_id)
        statement = delete(batches) if forget else update(batches).values(held_bytes=0)

        def work(connection: Connection) -> None:
            connection.execute(statement.where(batches.c.id == batch_id))
            claims.revoke(connection, batch_id)

        await self._write(batch_id, work)

    async def sweep(self, departed: Departed) -> None:
        """Removes the finished batches of tenants that are gone."""
        gone = await departed(await self._database.distinct(batches.c.tenant_id))
        await self._database.erase(batches.c.id, batches.c.tenant_id.in_(gone) & (batches.c.held_bytes == 0))

    async def _write[Result](self, batch_id: str, work: Callable[[Connection], Result]) -> Result:
        def checked(connection: Connection) -> Result:
            if not claims.holds(connection, batch_id, self._gateway):
                raise Reassigned
            return work(connection)

        return await self._database.write(checked, batch_id)

    async def _counted(self, query: Select[*tuple[Any, ...]]) -> list[Batch]:
        def work(connection: Connection) -> list[Batch]:
            found = list(map(_decode, connection.scalars(query)))
            for batch in found:
                batch.totals = batch.totals or Totals(
                    *connection.execute(_TOTALS.where(answers.c.batch_id == batch.id)).one()
                )
            return found

        return await self._database.read(work)

    async def _page(self, query: Select[*tuple[Any, ...]], batch_id: str, after: int) -> Rows:
        """The next rows, as many as make a page by the size of their last column."""
        query = query.select_from(_JOINED).where(lines.c.batch_id == batch_id, lines.c.number > after)
        query = query.order_by(lines.c.number)

        def work(connection: Connection) -> Rows:
            sizes = query.with_only_columns(func.coalesce(func.length(query.selected_columns.body), 0))
            fitting = bisect_left(list(accumulate(connection.scalars(sizes.limit(_PAGE_ROWS)))), PAGE_BYTES) + 1
            return connection.execute(query.limit(min(fitting, _PAGE_ROWS))).all()

        return await self._database.read(work)


def _edit(connection: Connection, batch_id: str, change: Callable[[Batch], None]) -> Batch:
    this = batches.c.id == batch_id
    change(batch := _decode(connection.execute(select(batches.c.body).where(this)).scalar_one()))
    connection.execute(update(batches).where(this).values(body=msgspec.json.encode(batch)))
    return batch


def _decode(body: bytes) -> Batch:
    return msgspec.json.decode(body, type=Batch)
