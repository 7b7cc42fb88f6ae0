"""Moves several files at a time, since a bucket is slow to answer for each."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

_AT_ONCE = 8


def for_each[Item](items: Iterable[Item], work: Callable[[Item], Awaitable[None]]) -> None:
    """After a failure no more is begun, and what is under way is finished: a thread cannot be cancelled."""
    waiting, failures = iter(items), list[Exception]()

    async def worker() -> None:
        try:
            for item in waiting:
                if not failures:
                    await work(item)
        except Exception as error:
            failures.append(error)

    async def workers() -> None:
        await asyncio.gather(*(worker() for _ in range(_AT_ONCE)))

    asyncio.run(workers())
    if failures:
        raise failures[0]
