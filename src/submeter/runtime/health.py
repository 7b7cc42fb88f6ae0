"""The health check, which is the same for every engine."""

import asyncio

import aiohttp

from submeter.core.errors import ReplicaFailed
from submeter.core.status import Address

TIMEOUT_S = 3
_FRESH_S = 0.5


class Checks:
    """Any number of replicas may stand for one remote server. They share its latest check, so as not to flood it."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._latest: dict[tuple[str, str | None], asyncio.Task[bool]] = {}

    async def answers(self, address: Address) -> bool:
        def expire(check: asyncio.Task[bool]) -> None:
            check.get_loop().call_later(_FRESH_S, self._latest.pop, server)
            if not check.cancelled():
                check.exception()  # Whoever asked may have left.

        if (server := (address.url, address.secret)) not in self._latest:
            self._latest[server] = asyncio.create_task(answers(self._session, address))
            self._latest[server].add_done_callback(expire)
        return await asyncio.shield(self._latest[server])


async def answers(session: aiohttp.ClientSession, address: Address) -> bool:
    """False if it may yet recover. A server need not have a model list, so most statuses prove it alive."""
    status = await _status(session, address, "models")
    if status == 401:
        raise ReplicaFailed(f"{address.url} refuses the key. Check the model's `api_key_env`.")
    if status == 404 and not address.url.endswith("/v1") and await _status(session, address, "v1/models") in (200, 401):
        raise ReplicaFailed(f"The model's `url` lacks /v1. Set it to {address.url}/v1.")
    return status not in (None, 502, 503, 504)


async def _status(session: aiohttp.ClientSession, address: Address, path: str) -> int | None:
    try:
        async with session.get(
            f"{address.url}/{path}",
            headers=address.headers,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            allow_redirects=False,
        ) as response:
            await response.read()
    except aiohttp.ClientConnectorError as error:
        raise ReplicaFailed(f"Cannot connect to {address.url}: {error.strerror}.") from None
    except aiohttp.ClientError, TimeoutError:
        return None
    return response.status
