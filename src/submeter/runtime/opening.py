"""Chooses the runtime."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp

from submeter.runtime.health import Checks
from submeter.runtime.interface import Runtime
from submeter.runtime.local import LocalRuntime
from submeter.runtime.ray.berth import Term
from submeter.runtime.ray.channel import Channel
from submeter.runtime.ray.runtime import RayRuntime
from submeter.runtime.remote import Remotes
from submeter.runtime.workers import Workers


@contextlib.asynccontextmanager
async def open_runtime(
    workers: Workers,
    session: aiohttp.ClientSession,
    ray_address: str | None,
    installation: str,
    may_act: Callable[[], Awaitable[None]],
) -> AsyncIterator[Runtime]:
    """For one term as leader. `may_act` returns only while the term surely lasts."""
    if not ray_address:
        yield LocalRuntime(workers, session)
        return
    channel = Channel(ray_address, f"submeter-{installation}", workers.environment)
    async with channel.running():
        yield RayRuntime(Term(channel, may_act), Remotes(Checks(session), workers.environment))
