"""Reservations and usage. Whatever arrives during one commit goes into the next, together."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from queue import Empty, SimpleQueue

from submeter.core.usage import Answer, Entry, Hold, Standing
from submeter.store.accounts import LEASE_S, Accounts, Operation, standings
from submeter.store.database import Database, unreachable

_Waiting = tuple[Operation, asyncio.Future[Standing]]
_STANDING = standings(1)


class Ledger:
    """One thread does all the writing, in the order of arrival."""

    def __init__(self, database: Database, process: str, clock: Callable[[], float]) -> None:
        self._database, self._process, self._clock = database, process, clock
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[_Waiting | None] = SimpleQueue()
        self._accounts = Accounts(database, process)

    async def reserve(self, hold: Hold) -> Standing:
        """Sets `hold.granted` if it fits. Returns the standing that results."""
        try:
            return await self._submit(Operation(hold, False))
        except asyncio.CancelledError:
            self._submit(Operation(hold, True)).cancel()
            raise

    def settle(self, hold: Hold, entry: Entry | None, answer: Answer | None = None) -> asyncio.Future[Standing]:
        """Frees the hold and records the entry. The result comes when that is durable; cancelling it stops nothing.

        With an answer, both are recorded, or neither if its line has one already.
        """
        return self._submit(Operation(hold, True, entry, answer))

    async def standing(self, tenant_id: str, day: str) -> Standing:
        values = {"tenant0": tenant_id, "day0": day, "process": self._process, "now": self._clock()}
        row = await self._database.read(lambda connection: connection.execute(_STANDING, values).first())
        return Standing(sum(row[2::2]), sum(row[3::2])) if row else Standing(0, 0)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        writer = threading.Thread(target=self._write, name="ledger", daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            await asyncio.to_thread(writer.join)

    def _submit(self, operation: Operation) -> asyncio.Future[Standing]:
        result: asyncio.Future[Standing] = self._loop.create_future()
        self._inbox.put((operation, result))
        return result

    def _write(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            # On Linux, a wake-up then does not interrupt the event loop, which holds the GIL anyway.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        unsaved: list[_Waiting] = []
        arrived: list[_Waiting | None] = []
        while None not in arrived:
            try:
                arrived = [self._inbox.get(timeout=0.5 if unsaved else LEASE_S / 5)]
            except Empty:
                arrived = []
            arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
            waiting, unsaved = unsaved + [each for each in arrived if each], []
            outcomes: Sequence[Standing | Exception]
            try:
                outcomes = self._commit([operation for operation, _ in waiting])
            except Exception as error:
                unsaved = [each for each in waiting if each[0].settles]
                outcomes = [unreachable(error)] * len(waiting)
            self._loop.call_soon_threadsafe(_resolve, waiting, outcomes)
        self._accounts.close()

    def _commit(self, operations: list[Operation]) -> list[Standing]:
        if not operations and self._accounts.idle:
            return []
        try:
            return self._accounts.commit(operations, self._clock())
        except self._database.dialect.lost:  # The database may have restarted long ago.
            return self._accounts.commit(operations, self._clock())


def _resolve(waiting: list[_Waiting], outcomes: Sequence[Standing | Exception]) -> None:
    for (_, result), outcome in zip(waiting, outcomes, strict=True):
        if result.done():
            continue
        if isinstance(outcome, Exception):
            result.set_exception(outcome)
        else:
            result.set_result(outcome)
