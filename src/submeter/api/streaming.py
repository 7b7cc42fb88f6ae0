"""Sends a reply, whole or as events, whichever API asked for it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Protocol

import msgspec
from starlette.types import Send

from submeter.api.errors import understand
from submeter.core import wire
from submeter.core.errors import SubmeterError
from submeter.core.replies import Chunk
from submeter.core.requests import Object
from submeter.gateway.call import Call

STALL_S = 60
"""A client that reads nothing for this long gives up its place on the replica."""


class Events(Protocol):
    """One reply's stream, in one API's words."""

    def more(self, chunk: Chunk) -> bytes: ...

    async def end(self, chunk: Chunk) -> bytes: ...

    def failure(self, error: SubmeterError) -> bytes: ...


def named_event(body: Object) -> bytes:
    return f"event: {body['type']}\n".encode() + wire.event(body)


async def send_whole(call: Call, reply: Object, send: Send) -> None:
    body = msgspec.json.encode(reply)
    await _start(call, {"content-type": "application/json", "content-length": str(len(body))}, send)
    await send({"type": "http.response.body", "body": body})


async def send_stream(call: Call, chunks: AsyncGenerator[Chunk], events: Events, send: Send) -> None:
    async with aclosing(chunks):
        chunk = await anext(chunks)  # Until now a refusal can still have its own status.
        await _start(
            call, {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}, send
        )
        try:
            while chunk.usage is None:
                async with asyncio.timeout(STALL_S):
                    await send({"type": "http.response.body", "body": events.more(chunk), "more_body": True})
                chunk = await anext(chunks)
            ending = await events.end(chunk)
        except TimeoutError:
            return
        except Exception as error:
            ending = events.failure(understand(error))
    await send({"type": "http.response.body", "body": ending})


def _start(call: Call, headers: dict[str, str], send: Send) -> Awaitable[None]:
    encoded = [(name.encode(), value.encode()) for name, value in (call.headers | headers).items()]
    return send({"type": "http.response.start", "status": 200, "headers": encoded})
