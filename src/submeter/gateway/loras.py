"""Loads custom models into a vLLM replica when they are first asked for, and unloads the longest unused."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import PurePath

import aiohttp

from submeter.core import wire
from submeter.core.engines import MAX_LOADED_LORAS
from submeter.core.errors import ReplicaFailed

log = logging.getLogger(__name__)


class Loras:
    def __init__(self, send: Callable[[object, str], Awaitable[aiohttp.ClientResponse]]) -> None:
        self._send = send
        self._held: dict[str, bool] = {}
        """Those that this gateway asked for, and whether the replica said that it had them. Longest unused first."""
        self._users: Counter[str] = Counter()
        self._changing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def loaded(self, folder: str) -> AsyncIterator[str]:
        """Gives its name, which is never another adapter's: vLLM's prefix cache goes by it."""
        name = PurePath(folder).name
        self._users[name] += 1
        self._held[name] = self._held.pop(name, False)
        try:
            if not self._held[name]:
                async with self._changing:
                    await self._load(name, folder)
            yield name
        finally:
            self._users -= Counter([name])

    async def load_again(self, folder: str) -> None:
        """Within `loaded`, if the replica turns out not to have it."""
        self._held[name := PurePath(folder).name] = False
        async with self._changing:
            await self._load(name, folder)

    async def _load(self, name: str, folder: str) -> None:
        if self._held[name]:
            return
        while len(self._held) > MAX_LOADED_LORAS and (idle := [each for each in self._held if not self._users[each]]):
            del self._held[idle[0]]
            if refusal := await self._call("/unload_lora_adapter", lora_name=idle[0]):
                log.info("vLLM did not unload %s: %s", idle[0], refusal)
        refusal = await self._call("/load_lora_adapter", lora_name=name, lora_path=folder)
        if refusal and "already been loaded" not in refusal:  # The caller who asked for it may have left early.
            log.warning("vLLM did not load %s: %s", folder, refusal)  # It names the operator's folders.
            raise ReplicaFailed("The engine could not load this custom model. The server's log has the details.")
        self._held[name] = True

    async def _call(self, path: str, **fields: str) -> str | None:
        """Returns the refusal, if there is one."""
        async with await self._send(fields, path) as response:
            body = await response.read()
        return None if response.status == 200 else f"{response.status} {wire.read_error(body)['message']}"
