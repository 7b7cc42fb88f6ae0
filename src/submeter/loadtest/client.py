"""Streams one request and times it. Token counts are always the server's own."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from submeter.core import wire
from submeter.core.errors import SubmeterError
from submeter.core.replies import Usage
from submeter.core.requests import Object

SILENCE_S = 3600
"""On an overloaded server, a request can wait behind hundreds of others."""


class Unsupported(SubmeterError):
    """The server might take the request in another form."""


@dataclass(frozen=True)
class Target:
    url: str
    """What comes before `/chat/completions`."""
    model: str
    key: str | None = None


@dataclass(frozen=True)
class Timing:
    usage: Usage
    began: float
    first_token_s: float
    latency_s: float

    @property
    def tokens(self) -> int:
        return self.usage.prompt_tokens + self.usage.completion_tokens

    @property
    def ended(self) -> float:
        return self.began + self.latency_s

    @property
    def per_token_s(self) -> float | None:
        """None unless tokens were seen to follow the first."""
        later, seconds = self.usage.completion_tokens - 1, self.latency_s - self.first_token_s
        return seconds / later if later > 0 and seconds > 0 else None


class Client:
    def __init__(self, target: Target, http: aiohttp.ClientSession) -> None:
        self._target, self._http = target, http

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, target: Target) -> AsyncIterator[Self]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_S),
            headers={"X-cb-cache": "none"} | ({"Authorization": f"Bearer {target.key}"} if target.key else {}),
        ) as http:
            yield cls(target, http)

    async def send(self, request: Object) -> Timing:
        url = self._target.url + ("/chat/completions" if "messages" in request else "/completions")
        body, began = {"model": self._target.model, "stream": True, **request}, time.perf_counter()
        first = usage = None
        try:
            async with self._http.post(url, json=body, allow_redirects=False) as response:
                async for data in _answers(response):
                    chunk = wire.read_chunk(data)
                    # A chat opens with its role before any token exists. A completion's token may have no text.
                    if first is None and any("prompt" in request or not piece.empty for piece in chunk.pieces):
                        first = time.perf_counter()
                    usage = chunk.usage or usage
        except (aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError) as cause:
            raise SubmeterError(f"The call to {url} failed: {cause}. Check the address and the server.") from None
        ended = time.perf_counter()
        if not (usage and usage.prompt_tokens):
            raise Unsupported(f"{url} reports no token usage, so there is nothing to count. Turn it on there.")
        if first is None or response.content_type == "application/json":
            first = ended
        return Timing(usage, began, first - began, ended - began)

    async def ready_replicas(self) -> int | None:
        """Only Submeter says."""
        url = f"{self._target.url}/models/{quote(self._target.model, safe='')}"
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with asyncio.timeout(10), self._http.get(url, allow_redirects=False) as response:
                match await response.json():
                    case {"ready_replicas": int(count)} if count > 0:
                        return count
        return None


async def _answers(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    if response.status != 200:
        kind = SubmeterError if response.status in (401, 402, 403, 429, 503) else Unsupported
        raise kind(f"The server answered {response.status}: {wire.read_error(await response.read())['message']}")
    if response.content_type == "application/json":
        yield await response.read()
        return
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            yield data
