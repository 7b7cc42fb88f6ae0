"""Answers the lines of one batch."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from submeter.core.bodies import whole_body
from submeter.core.errors import InvalidRequest, NotFound, RateLimited, SubmeterError, Unavailable
from submeter.core.jobs import Batch, Line
from submeter.core.replies import Chunk, Usage
from submeter.core.requests import ROUTES, EmbeddingRequest, Request, parse
from submeter.core.usage import Answer, Hold
from submeter.gateway.access import Caller
from submeter.gateway.call import Call
from submeter.gateway.pipeline import Pipeline
from submeter.gateway.quota import OverAllowance
from submeter.jobs.attempts import send
from submeter.jobs.batches.output import output_line, refused_line
from submeter.jobs.prompt.results import answered_row
from submeter.store.batches import BatchStore

POLL_S = 0.25
_PROBE_S = 1
_WINDOW_LINES = 256
_WINDOW_BYTES = 8 * 2**20


@dataclass
class Run:
    batch: Batch
    prepaid: Hold | None
    store: BatchStore
    pipeline: Pipeline
    clock: Callable[[], float]
    _pausing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _answered: int = 0

    @property
    def caller(self) -> Caller | None:
        return self.pipeline.access.resume(self.batch.tenant_id, self.batch.key)

    async def answer_all(self) -> None:
        """A window of lines is in memory at a time."""
        done: asyncio.Queue[int] = asyncio.Queue()
        after, count, size = -1, 0, 0

        async def answer(line: Line) -> None:
            await self._answer(line)
            done.put_nowait(len(line.body))

        await self._say(None)
        async with asyncio.TaskGroup() as tasks:
            while page := await self.store.unanswered(self.batch.id, after):
                for line in page:
                    while count >= _WINDOW_LINES or size >= _WINDOW_BYTES:
                        count, size = count - 1, size - await done.get()
                    after, count, size = line.number, count + 1, size + len(line.body)
                    tasks.create_task(answer(line))

    async def _answer(self, line: Line) -> None:
        while True:
            try:
                request: Request | EmbeddingRequest = parse(line.body, ROUTES[self.batch.endpoint])
                if getattr(request, "conversation", None):
                    raise InvalidRequest(
                        "A batch's lines run in any order. Remove `conversation`.", param="conversation"
                    )
                await send(self.pipeline, partial(self._call, line, request), request)
                self._answered += 1
                return await self._say(None)
            except SubmeterError as error:
                if not await self._wait_out(error):
                    body = refused_line(self.batch, line.number, line.label, error)
                    return await self.store.refuse(Answer(self.batch.id, line.number, False, 0, 0, body))

    def _call(self, line: Line, request: Request | EmbeddingRequest) -> Call:
        if (caller := self.caller) is None:
            raise NotFound("The tenant was deleted.")
        call = Call(caller, self.clock(), asked=self.batch.asked, background=True, in_job=True, prepaid=self.prepaid)
        call.answer = partial(self._written, line, request)
        return call

    def _written(self, line: Line, request: Request | EmbeddingRequest, call: Call, reply: Chunk) -> Answer:
        if self.batch.input_file_id:
            body = whole_body(request, reply, call.id, call.began)
            response = {"status_code": 200, "request_id": call.id, "body": body}
            text = output_line(self.batch, line.number, line.label, response)
        else:
            text = msgspec.json.encode(answered_row(msgspec.json.decode(line.label), call, reply))
        usage = reply.usage or Usage()
        return Answer(self.batch.id, line.number, True, usage.prompt_tokens, usage.completion_tokens, text)

    async def _wait_out(self, error: SubmeterError) -> bool:
        """Returns when the line is worth another try, or False if it never will be."""
        if isinstance(error, OverAllowance) and error.retry_after_s is None:
            if error.hold.tokens > (error.hold.limit or 0):
                return False
            async with self._pausing:  # One line watches the clock for them all.
                while (caller := self.caller) and caller.tenant.daily_tokens == error.hold.limit:
                    if self.clock() >= error.day.ends.timestamp():
                        break
                    await self._say(f"The daily allowance is spent. The batch goes on at {error.day.ends.isoformat()}.")
                    await asyncio.sleep(POLL_S)
            await self._say(None)
            return True
        if isinstance(error, RateLimited | Unavailable):
            answered = self._answered
            async with self._pausing:  # One line at a time tries again, until one gets through.
                if answered == self._answered:
                    await self._say(f"The batch is waiting. {error.message[:200]}")
                    await asyncio.sleep(_PROBE_S)
            return True
        return False

    async def _say(self, reason: str | None) -> None:
        if reason != self.batch.reason:
            self.batch.reason = reason
            await self.store.edit(self.batch.id, lambda stored: setattr(stored, "reason", self.batch.reason))
