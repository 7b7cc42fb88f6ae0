"""Runs PROMPT queries: checked and reserved whole, then answered at once if small and as a batch if large."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, replace

import msgspec

from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.core.jobs import MAX_LINES, Batch, Line
from submeter.core.requests import ChatRequest, Message, Object
from submeter.core.turns import Turns
from submeter.core.usage import Hold
from submeter.gateway.access import Route
from submeter.gateway.call import Call
from submeter.gateway.pipeline import Pipeline
from submeter.gateway.validation import default_max_tokens
from submeter.jobs import prompt
from submeter.jobs.attempts import send
from submeter.jobs.batches.forecast import check_async
from submeter.jobs.batches.queue import Batches
from submeter.jobs.prompt.query import Output, Select
from submeter.jobs.prompt.results import answered_row, failed_row
from submeter.jobs.uploads import Uploads
from submeter.store.files import TABLE

MAX_DIRECT_REPLIES = 500
MAX_WAIT_S = 60
_LIVE_REPLIES = 8
"""A query with more replies than this runs at a batch's priority."""
_ADVICE = "lower max_new_tokens, or use fewer templates, models or rows"


@dataclass(frozen=True)
class Plan:
    query: prompt.Query
    routes: list[Route]
    rows: list[dict[str, str]]

    @property
    def replies(self) -> int:
        return len(self.query.templates) * len(self.routes) * len(self.rows)

    @property
    def lengths(self) -> list[int]:
        """The most that a reply can cost, for each model that counts against the allowance."""
        shared = (route.endpoint for route in self.routes if route.endpoint.shared)
        return [self.query.options.get("max_tokens") or default_max_tokens(endpoint) or 0 for endpoint in shared]

    @property
    def expected_tokens(self) -> int:
        return len(self.query.templates) * len(self.rows) * sum(self.lengths)

    @property
    def arithmetic(self) -> str:
        lengths, templates, rows = (
            self.lengths,
            _some(len(self.query.templates), "template"),
            _some(len(self.rows), "row"),
        )
        if len(set(lengths)) == 1:
            return f"{templates} x {_some(len(lengths), 'model')} x {rows} x {_some(lengths[0], 'token')}"
        return f"{templates} x {rows} x ({' + '.join(map(str, lengths)) or 0}) tokens on shared endpoints"

    def requests(self) -> Iterator[tuple[Object, ChatRequest]]:
        """Each with the cells of its result that are known already."""
        if not self.rows:
            return
        columns = prompt.Columns(self.rows[0])
        fillers = [(template, template.filler(columns)) for template in self.query.templates]
        for index, row in enumerate(self.rows):
            for template, fill in fillers:
                text = fill(row)
                for name in (route.endpoint.name for route in self.routes):
                    known: Object = {"sample_index": index, "template": template.label, "model": name, "prompt": text}
                    request = ChatRequest(model=name, messages=[Message("user", text)], **self.query.options)
                    yield known | ({"given": row} if self.query.metadata else {}), request


class Queries:
    def __init__(self, pipeline: Pipeline, uploads: Uploads, batches: Batches, clock: Callable[[], float]) -> None:
        self._pipeline, self._uploads, self._batches, self._clock = pipeline, uploads, batches, clock
        self._selecting = Turns("SELECTs", MAX_WAIT_S)

    async def plan(self, call: Call, text: str, file_id: str | None) -> Plan:
        """`file_id` is the dataset, whatever name the query gives it. With no GIVEN, all its rows are used."""
        self._pipeline.rates.admit(call)
        query, access = await asyncio.to_thread(prompt.parse, text), self._pipeline.access
        routes = [access.route(call.caller, name, "chat") for name in query.models]
        shared = (route for route in access.routes(call.caller) if route.endpoint.shared and route.model.kind == "chat")
        if not (routes := routes or list(itertools.islice(shared, 1))):
            raise InvalidRequest("There is no shared chat endpoint. Name one with USING.", param="query")
        if file_id and not query.given:
            query = replace(query, given=Select((Output(None),), file_id, None, (), None, 0))
        if query.dataset is None:
            if file_id:
                raise InvalidRequest("This query's GIVEN reads no dataset. Leave one of them out.", param="query")
            rows = await asyncio.to_thread(prompt.rows, query)
        else:
            file = await self._uploads.dataset(call.caller.tenant, query.dataset, file_id)
            async with self._selecting.take(call.caller.tenant), self._uploads.store.fetched(file, TABLE) as table:
                rows = await asyncio.to_thread(prompt.rows, query, table)
        if (plan := Plan(query, routes, rows)).replies > MAX_LINES:
            message = (
                f"This query asks for {plan.replies:,} replies, and the limit is {MAX_LINES:,}. Split it with LIMIT."
            )
            raise InvalidRequest(message, param="query")
        return plan

    async def enqueue(self, call: Call, plan: Plan) -> Batch:
        for route in plan.routes:
            check_async(route.endpoint)

        def lines() -> Iterator[Line]:
            for number, (known, request) in enumerate(plan.requests()):
                yield Line(number, msgspec.json.encode(known).decode(), msgspec.json.encode(request))

        size = await asyncio.to_thread(lambda: sum(len(line.label) + len(line.body) for line in lines()))
        batch, hold = (
            self._batches.draft(call.caller, call.asked, "/v1/chat/completions", "", "24h"),
            await self._prepay(call, plan),
        )
        try:
            await self._batches.from_lines(call.caller, batch, lines(), size, hold)
        except BaseException:
            await self._pipeline.quota.release(hold)
            raise
        return batch

    async def answer(self, call: Call, plan: Plan) -> AsyncGenerator[Object]:
        """The rows in order. If every one fails, that is the query's own error."""
        requests = await asyncio.to_thread(lambda: list(plan.requests()))
        hold = await self._prepay(call, plan)
        errors: list[SubmeterError] = []

        def new_call() -> Call:
            background = plan.replies > _LIVE_REPLIES
            return Call(call.caller, self._clock(), asked=call.asked, background=background, in_job=True, prepaid=hold)

        async def row(known: Object, request: ChatRequest) -> Object:
            try:
                return answered_row(known, *await send(self._pipeline, new_call, request))
            except SubmeterError as error:
                errors.append(error)
                return failed_row(known, error)

        tasks = [asyncio.create_task(row(*pair)) for pair in requests]
        try:
            held = []
            for number, task in enumerate(tasks, 1):
                held.append(await task)
                if len(held) < number or "error" not in held[-1]:
                    while held:
                        yield held.pop(0)
            if held:
                raise errors[0]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.shield(self._wind_up(tasks, hold))

    async def _wind_up(self, tasks: list[asyncio.Task[Object]], hold: Hold) -> None:
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._pipeline.quota.release(hold)

    async def _prepay(self, call: Call, plan: Plan) -> Hold:
        return await self._pipeline.quota.prepay(call, plan.expected_tokens, plan.arithmetic, _ADVICE)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
