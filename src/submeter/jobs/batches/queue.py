"""Creates batches, and sees each one through to its end, across restarts."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from submeter.core.errors import Conflict, InvalidRequest, NotFound
from submeter.core.jobs import Batch, Ending, Line, Totals, new_id
from submeter.core.usage import Hold
from submeter.gateway.access import Caller
from submeter.gateway.pipeline import Pipeline
from submeter.jobs.batches.forecast import expected_tokens, forecast
from submeter.jobs.batches.intake import Intake
from submeter.jobs.batches.output import finish
from submeter.jobs.batches.run import POLL_S, Run
from submeter.store.batches import PAGE_BYTES, BatchStore, Reassigned
from submeter.store.files import FileStore

_RETRY_S = 5
_UNDER_WAY = ("in_progress", "finalizing", "cancelling")

log = logging.getLogger(__name__)


class Batches:
    def __init__(
        self,
        store: BatchStore,
        files: FileStore,
        pipeline: Pipeline,
        catch_up: Callable[[], Awaitable[None]],
        clock: Callable[[], float],
    ) -> None:
        """`catch_up` takes in the records that other gateways have changed."""
        self.store, self._files, self._pipeline, self._catch_up, self._clock = store, files, pipeline, catch_up, clock
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._arriving: set[str] = set()
        self._tending = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.gather(*map(self._stop, list(self._tasks)))

    async def tend(self) -> None:
        """A batch runs on the gateway that took it in. This adopts those with none, and drops those that left."""
        async with self._tending:
            running, arriving = set(self._tasks), self._arriving.copy()
            free, own = await self.store.unfinished()
            await asyncio.gather(*map(self._stop, running - own.keys()))
            forgotten = {name: own[name] for name in own.keys() - self._tasks.keys()}  # A claim's answer was lost.
            for batch_id, tenant_id in (free | forgotten).items():
                if batch_id not in arriving | self._arriving and await self.store.claim(batch_id):
                    await self._stop(batch_id)
                    await self._catch_up()  # Or a tenant that is new to this gateway would seem to be deleted.
                    self._start(tenant_id, batch_id)

    def draft(self, caller: Caller, asked: dict[str, str], endpoint: str, input_file_id: str, window: str) -> Batch:
        now = int(self._clock())
        return Batch(
            id=new_id("batch_"),
            tenant_id=caller.tenant.id,
            key=caller.key,
            asked=asked,
            endpoint=endpoint,
            input_file_id=input_file_id,
            completion_window=window,
            created_at=now,
            expires_at=now + 3600 * int(window.removesuffix("h")),
        )

    async def from_file(self, caller: Caller, batch: Batch) -> Batch:
        """The file is checked before this returns, so the caller hears at once of a fault or a poor fit."""
        file = await self._files.get(caller.tenant.id, batch.input_file_id)
        if file.purpose != "batch":
            raise InvalidRequest(
                f"That file's purpose is `{file.purpose}`. Upload it as `batch`.", param="input_file_id"
            )
        async with self._files.fetched(file) as path, self._admitted(caller, batch, file.bytes):
            intake = Intake(path, batch.endpoint)
            await self._queue(batch, intake.lines())
            if intake.errors:
                batch.errors, batch.lines, batch.totals = intake.errors, 0, Totals()
            else:
                batch.expected_tokens = expected_tokens(self._pipeline.access, caller, intake.asked)
                unfinished = await self.store.unfinished_of(caller.tenant.id)
                batch.warning = await forecast(self._pipeline.quota, caller, batch, unfinished)
        return batch

    async def from_lines(self, caller: Caller, batch: Batch, lines: Iterator[Line], size: int, prepaid: Hold) -> None:
        """Takes the hold over, unless it raises."""
        async with self._admitted(caller, batch, size, prepaid):
            await self._queue(batch, lines)

    async def cancel(self, tenant_id: str, batch_id: str) -> Batch:
        def mark(batch: Batch) -> None:
            if batch.status == "in_progress":
                batch.enter("cancelling", self._clock())
            elif batch.status not in ("cancelling", "cancelled"):
                raise Conflict(f"This batch is {batch.status}, so it cannot be cancelled.")

        counted = await self.store.get(tenant_id, batch_id)
        batch = await self.store.interrupt(batch_id, mark)
        await self.tend()
        batch.totals = counted.totals
        return batch

    @contextlib.asynccontextmanager
    async def _admitted(
        self, caller: Caller, batch: Batch, size: int, prepaid: Hold | None = None
    ) -> AsyncIterator[None]:
        """A batch that is still `validating` when it is started was never accepted, and is forgotten."""
        accepted = False
        self._arriving.add(batch.id)
        try:
            await self.store.add(batch, caller.tenant, size)
            yield
            batch.enter("failed" if batch.errors else "in_progress", self._clock())
            await self.store.replace(batch)
            accepted = True
        finally:
            self._arriving.remove(batch.id)
            self._start(batch.tenant_id, batch.id, prepaid if accepted else None)

    async def _queue(self, batch: Batch, lines: Iterator[Line]) -> None:
        def take() -> list[Line]:
            page, size = [], 0
            while size < PAGE_BYTES and (line := next(lines, None)):
                page.append(line)
                size += len(line.body) + len(line.label) + 500
            return page

        while page := await asyncio.to_thread(take):
            await self.store.add_lines(batch.id, page)
            batch.lines += len(page)

    def _start(self, tenant_id: str, batch_id: str, prepaid: Hold | None = None) -> None:
        self._tasks[batch_id] = asyncio.create_task(self._see_through(tenant_id, batch_id, prepaid))

    async def _stop(self, batch_id: str) -> None:
        if task := self._tasks.pop(batch_id, None):
            task.cancel()
            await asyncio.wait([task])

    async def _see_through(self, tenant_id: str, batch_id: str, prepaid: Hold | None) -> None:
        """Every step can be repeated, so after any failure it starts again from what is stored."""
        while True:
            held, prepaid = prepaid, None
            try:
                run = await self._run(tenant_id, batch_id, held)
                if run.batch.status in _UNDER_WAY and run.caller:
                    await finish(run.batch, await self._ending(batch_id), self.store, self._files, self._clock())
                return await self.store.clear(batch_id, forget=run.batch.status == "validating" or not run.caller)
            except NotFound, Reassigned:
                return None
            except Exception as error:
                log.error("The batch %s met a failure, and will go on", batch_id, exc_info=error)
                await asyncio.sleep(_RETRY_S)

    async def _run(self, tenant_id: str, batch_id: str, prepaid: Hold | None) -> Run:
        """Returns when no line is under way, and every charge is durable."""
        try:
            run = Run(await self.store.get(tenant_id, batch_id), prepaid, self.store, self._pipeline, self._clock)
            await self._answer(run)
        except BaseException:
            self._pipeline.quota.release(prepaid).cancel()
            raise
        await self._pipeline.quota.release(prepaid)
        return run

    async def _answer(self, run: Run) -> None:
        batch = run.batch

        def wanted() -> bool:
            return batch.status == "in_progress" and self._clock() < batch.expires_at and run.caller is not None

        work = asyncio.create_task(run.answer_all())
        try:
            while wanted() and not work.done():
                await asyncio.wait([work], timeout=POLL_S)
        finally:
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _ending(self, batch_id: str) -> Ending:
        def close(stored: Batch) -> None:
            if stored.status == "in_progress":
                stored.enter("finalizing", self._clock())

        if (await self.store.edit(batch_id, close)).status == "cancelling":
            return "cancelled"
        return "expired" if await self.store.unanswered(batch_id, -1) else "completed"
