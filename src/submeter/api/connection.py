"""What bare ASGI routes need to know of their connection."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from submeter.core.errors import TooLarge
from submeter.core.nesting import check_nesting

MAX_FIELDS = 100_000
"""Values in a body that Pydantic reads, which describes every wrong one at a cost of a kilobyte."""


async def read_body(receive: Receive) -> bytes:
    parts, more = [], True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        more = message.get("more_body", False)
    return b"".join(parts)


async def while_connected(receive: Receive, work: Awaitable[None]) -> None:
    """After the body, the only message left to receive is that the client has gone."""
    gone = asyncio.ensure_future(receive())
    try:
        async with asyncio.timeout(None) as limit:

            def stop(_: object) -> None:
                if not gone.cancelled() and working:
                    limit.reschedule(0)

            working = True
            gone.add_done_callback(stop)
            await work
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        working = False
        gone.cancel()


def cache_headers(scope: Scope) -> dict[str, str]:
    asked: dict[str, str] = {}
    for name, value in scope["headers"]:
        if name.startswith(b"x-cb-"):
            short, text = name[5:].decode("latin-1"), value.decode("latin-1").strip()
            asked[short] = f"{asked[short]}, {text}" if short in asked else text
    return asked


def bounded(receive: Receive, declared: int, limit: int) -> Receive:
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise TooLarge(f"The body is over {limit // 2**20} MiB. Send less.", code="body_too_large")

    async def counted() -> Message:
        nonlocal received
        message = await receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(declared)
    return counted


def shallow(receive: Receive) -> Receive:
    """For JSON that FastAPI parses. The last part of the body passes only once the whole is known to be safe."""
    parts: list[bytes] = []

    async def checked() -> Message:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            body = b"".join(parts)
            parts.clear()
            check_nesting(body, MAX_FIELDS)
        return message

    return checked
