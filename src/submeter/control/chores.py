"""Work that recurs for as long as the server runs."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine

from submeter.core.errors import Unavailable

_TICK_S = 0.25
_BACKOFF_S = 2

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def every(
    period_s: float, chore: Callable[[], Awaitable[None]], clock: Callable[[], float]
) -> AsyncIterator[None]:
    """The period is measured on `clock`, and is at least a tick. A failure is logged, and the chore goes on."""

    async def repeat() -> None:
        while True:
            last = clock()
            try:
                await chore()
            except Exception as error:
                if not isinstance(error, Unavailable):  # The store has logged its own trouble.
                    log.exception("A chore failed")
                await asyncio.sleep(_BACKOFF_S)
            await asyncio.sleep(_TICK_S)
            while abs(clock() - last) < period_s:
                await asyncio.sleep(_TICK_S)

    async with background(repeat()):
        yield


@contextlib.asynccontextmanager
async def background(work: Coroutine[object, object, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
