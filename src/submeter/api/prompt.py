"""`/v1/prompt`."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from submeter.api.batches import show_batch
from submeter.api.connection import cache_headers, while_connected
from submeter.api.services import Anyone, Counted, Server, Services
from submeter.core.errors import InvalidRequest
from submeter.core.requests import Object
from submeter.gateway.call import Call
from submeter.jobs.queries import MAX_DIRECT_REPLIES
from submeter.tables import results, write_table
from submeter.tables.limits import MAX_COLUMNS, at_most

router = APIRouter(tags=["v1"])


class Question(BaseModel, extra="forbid"):
    query: str
    dataset_file_id: str | None = Field(default=None, description="The dataset, whatever name the query gives it.")
    dry_run: bool = Field(default=False, description="Only work out what it could cost.")
    background: bool = Field(default=False, description="Run it as a batch, however small it is.")
    stream: bool = Field(default=False, description="Send each row as a line of JSON, as soon as it is its turn.")


class Row(BaseModel, extra="allow"):
    given: dict[str, Any] = {}


class Results(BaseModel, extra="forbid"):
    rows: Annotated[list[Row], Field(max_length=MAX_DIRECT_REPLIES, description="As /v1/prompt answered them.")]


@router.post("/v1/prompt")
async def run_prompt(question: Question, request: Request, server: Server, caller: Anyone) -> Response:
    """Answers `rows`, or for a large query 202 and a `batch`, whose output file will hold the rows."""
    call = Call(caller, server.clock(), asked=cache_headers(request.scope))
    plan = await server.queries.plan(call, question.query, question.dataset_file_id)
    if question.dry_run:
        quota = await server.pipeline.quota.report(caller.tenant, call.began)
        fits = quota["limit"] is None or plan.expected_tokens <= quota["remaining"]
        cost = {"replies": plan.replies, "arithmetic": plan.arithmetic, "expected_tokens": plan.expected_tokens}
        return _json(cost | {"fits": fits, "quota": quota})
    if question.background or plan.replies > MAX_DIRECT_REPLIES:
        return _json({"batch": show_batch(await server.queries.enqueue(call, plan))}, 202)
    return _Rows(server.queries.answer(call, plan), plan.replies, question.stream)


@router.post("/v1/prompt/csv", response_class=Response)
async def convert_rows(answer: Results, server: Server, _: Counted) -> Response:
    """A query's rows as CSV, in which no cell is a spreadsheet's formula."""
    return await _as_csv(server, lambda: map(dict, answer.rows))


@router.get("/v1/batches/{batch_id}/csv", response_class=Response)
async def download_rows(batch_id: str, server: Server, caller: Counted) -> Response:
    """The rows of a PROMPT query that ran as a batch."""
    batch, files = await server.batches.store.get(caller.tenant.id, batch_id), server.uploads.store
    if batch.input_file_id or not batch.output_file_id:
        raise InvalidRequest("Only a PROMPT query's batch has a table, once it has ended. Check its `output_file_id`.")
    async with files.fetched(await files.get(caller.tenant.id, batch.output_file_id)) as output:
        return await _as_csv(server, lambda: _rows_in(output))


def _rows_in(path: Path) -> Iterator[Object]:
    with path.open("rb") as file:
        yield from map(msgspec.json.decode, file)


async def _as_csv(server: Services, rows: Callable[[], Iterable[Object]]) -> Response:
    """The rows are read twice, since they may not fit in memory. The open file outlasts its folder."""

    def write(path: Path) -> None:
        columns = results.columns(map(results.flat, rows()))
        at_most(2 * MAX_COLUMNS, len(columns), "columns")
        write_table(map(results.flat, rows()), columns, path)

    with server.uploads.store.workspace() as folder:
        await asyncio.to_thread(write, path := folder / "results.csv")
        file = path.open("rb")

    def blocks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(2**20), b"")

    return StreamingResponse(blocks(), media_type="text/csv")


class _Rows(Response):
    """The status waits for the first row, since the query may yet be refused."""

    def __init__(self, rows: AsyncGenerator[Object], count: int, stream: bool) -> None:
        super().__init__()
        self._rows, self._count, self._stream = rows, count, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def whole() -> None:
            await _json({"rows": [row async for row in self._rows]})(scope, receive, send)

        async def streamed() -> None:
            row = await anext(self._rows, None)
            headers = [(b"content-type", b"application/x-ndjson"), (b"x-total-rows", b"%d" % self._count)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while row is not None:
                await send({"type": "http.response.body", "body": msgspec.json.encode(row) + b"\n", "more_body": True})
                row = await anext(self._rows, None)
            await send({"type": "http.response.body"})

        async with aclosing(self._rows):
            await while_connected(receive, streamed() if self._stream else whole())


def _json(body: dict[str, Any], status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
