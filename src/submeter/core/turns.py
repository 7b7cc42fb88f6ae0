"""Shares out heavy work on files, so that no tenant's can keep another's waiting."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from submeter.core.errors import RateLimited
from submeter.core.records import Tenant

AT_ONCE = 2


class Turns:
    """A tenant has one turn at a time, so it neither takes every place nor stands in the queue twice."""

    def __init__(self, work: str, patience_s: float) -> None:
        self._work, self._patience_s = work, patience_s
        self._places = asyncio.Semaphore(AT_ONCE)
        self._tenants: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, tenant: Tenant) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(self._patience_s):
                    await held.enter_async_context(self._tenants.setdefault(tenant.id, asyncio.Lock()))
                    await held.enter_async_context(self._places)
            except TimeoutError:
                message = f"This waited {self._patience_s} seconds for other {self._work} to end. Try again."
                raise RateLimited(message, code="queue_full", retry_after_s=10) from None
            yield
