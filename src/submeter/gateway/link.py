"""Calls one replica. Ours or not, it speaks OpenAI HTTP."""

import asyncio
import contextlib
import io
import logging
import re
from collections.abc import AsyncGenerator
from functools import partial
from typing import Literal
from weakref import WeakSet

import aiohttp
import msgspec
from msgspec.structs import replace

from submeter.core import wire
from submeter.core.errors import InvalidRequest, RateLimited, ReplicaFailed, SubmeterError
from submeter.core.replies import Chunk
from submeter.core.requests import (
    ROUTES,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Object,
    Request,
    StreamOptions,
)
from submeter.core.status import Address, Pulse
from submeter.core.vectors import read_vectors
from submeter.gateway.dialects import for_llama_cpp, reader_for
from submeter.gateway.events import EventReader
from submeter.gateway.loras import Loras
from submeter.gateway.reading import BYTES_PER_TOKEN

SILENCE_S = 600
_PATHS: dict[type, str] = {kind: path.removeprefix("/v1") for path, kind in ROUTES.items()}
_TOO_LONG = re.compile(r"context (length|size)|maximum model length|max_model_len")
_TOO_LONG_TO_EMBED = "increase the physical batch size"
_TEXT_ONLY = "input is not supported"
"""llama.cpp says these two with a 500."""

log = logging.getLogger(__name__)


class Disconnected(ReplicaFailed):
    def __init__(self) -> None:
        super().__init__("The model's replica stopped answering. Try again.", code="replica_lost", retry_after_s=1)


class _NotThere(ReplicaFailed):
    """The replica knows no such model or path."""


class Link:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.in_flight, self.pulse = 0, Pulse()
        self._strict, self._builtin = False, address.engine == "builtin"
        self._loras = Loras(partial(self._send, url=address.loader_url))
        self._reading: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_S),
            headers={"Content-Type": "application/json", "Accept": "text/event-stream", **address.headers},
        )

    async def close(self) -> None:
        """Ends the calls under way."""
        for response in list(self._reading):
            response.close()
        await self._session.close()

    async def stream(self, request: Request | EmbeddingRequest) -> AsyncGenerator[Chunk]:
        """Closing the generator closes the connection, which stops the generation."""
        self.pulse.calls += 1
        try:
            if isinstance(request, EmbeddingRequest):
                yield await self._embed(request)
                return
            async with self._name_for(request) as model, await self._open(request, model) as response:
                reader = reader_for(self.address.engine, request)
                if response.content_type != "text/event-stream":
                    yield reader.whole(await response.read())
                    return
                events, done = EventReader(), False
                async for data in response.content.iter_any():
                    self.pulse.beats += 1
                    for event in events.feed(data):
                        if event.startswith(b"[DONE]"):
                            done = True
                        elif not done:
                            yield reader.chunk(event)
                    if done:
                        await _await_end(response)
                        reader.check_complete()
                        return
                if reader.finished < request.choices:
                    raise Disconnected
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("The call to %s broke off: %r", self.address.url, error)
            raise Disconnected from None
        finally:
            self.pulse.calls -= 1

    async def detokenize(self, request: CompletionRequest) -> list[str]:
        if not self._builtin:
            raise InvalidRequest("This endpoint filters words, and cannot read token ids. Send text.", param="prompt")
        try:
            async with await self._post(request, "/detokenize") as response:
                return msgspec.json.decode(await response.read(), type=list[str])
        except aiohttp.ClientError, TimeoutError:
            raise Disconnected from None

    async def tokenize(self, request: ChatRequest) -> int:
        """How many tokens the prompt has. For other engines it is an estimate."""
        if not self._builtin:
            return -(-len(msgspec.json.encode((request.messages, request.tools))) // BYTES_PER_TOKEN)
        try:
            async with await self._post(request, "/tokenize") as response:
                return msgspec.json.decode(await response.read(), type=dict[str, int])["count"]
        except aiohttp.ClientError, TimeoutError:
            raise Disconnected from None

    async def _embed(self, request: EmbeddingRequest) -> Chunk:
        truncate = None if request.truncate == "NONE" else request.truncate
        if truncate and not self._builtin:
            raise InvalidRequest("This model's engine cannot `truncate`. Shorten the text yourself.", param="truncate")
        packed: Literal["base64"] | None = "base64" if self._builtin else None
        asked = EmbeddingRequest(
            model=self.address.model, input=request.input, encoding_format=packed, truncate=truncate
        )
        async with await self._post(asked) as response:
            return read_vectors(await response.read(), len(request.texts))

    def _name_for(self, request: Request) -> contextlib.AbstractAsyncContextManager[str]:
        """What the replica calls the model."""
        if not request.adapter or self._builtin:
            return contextlib.nullcontext(self.address.model)
        if self.address.engine != "vllm":
            raise InvalidRequest("This model's engine cannot serve a custom model. Tell the operator.", param="model")
        return self._loras.loaded(request.adapter)

    async def _open(self, request: Request, model: str) -> aiohttp.ClientResponse:
        request = replace(request, model=model, stream=True, stream_options=StreamOptions(True, True))
        if self._builtin:
            return await self._post(request)
        try:
            return await self._open_remote(request)
        except _NotThere:
            if not request.adapter:
                raise
        await self._loras.load_again(request.adapter)  # Another gateway unloaded it.
        return await self._open_remote(request)

    async def _open_remote(self, request: Request) -> aiohttp.ClientResponse:
        default_length, priority = request.fit_context, request.priority if self.address.engine == "vllm" else None
        request = replace(request, priority=priority, fit_context=None, adapter=None)
        try:
            return await self._post_remote(request)
        except InvalidRequest as refusal:
            if default_length and refusal.code == "context_length_exceeded":
                return await self._post_remote(replace(request, max_tokens=None))  # The server knows what room is left.
            if refusal.param == "max_tokens" and isinstance(request, ChatRequest):  # Newer models take only this name.
                return await self._post_remote(
                    replace(request, max_tokens=None, max_completion_tokens=request.max_tokens)
                )
            raise

    async def _post_remote(self, request: Request) -> aiohttp.ClientResponse:
        """The salt and running usage are extensions. A server that refuses them is not sent them again."""
        if self.address.engine == "vllm":  # Its prefix cache is on, so the salt must never be dropped.
            if isinstance(request, CompletionRequest) and request.max_tokens is None:
                request = replace(request, max_tokens=await self._room_in_vllm(request))
            return await self._post(request)
        if self.address.engine == "llama.cpp":
            return await self._post(for_llama_cpp(request), _PATHS[type(request)])
        if not self._strict:
            try:
                return await self._post(request)
            except InvalidRequest as refusal:
                if "cache_salt" not in refusal.message and "continuous_usage_stats" not in refusal.message:
                    raise
        response = await self._post(replace(request, cache_salt=None, stream_options=StreamOptions(True)))
        self._strict = True
        return response

    async def _room_in_vllm(self, request: CompletionRequest) -> int:
        """To vLLM, a completion with no `max_tokens` has 16."""
        longest = 0
        for prompt in request.prompts:
            if isinstance(prompt, str):
                async with await self._post({"model": request.model, "prompt": prompt}, "/../tokenize") as response:
                    prompt = (await response.json())["tokens"]
            longest = max(longest, len(prompt))
        return max((self.address.context_tokens or 0) - longest, 1)

    async def _post(self, request: Request | EmbeddingRequest | Object, path: str = "") -> aiohttp.ClientResponse:
        response = await self._send(request, path or _PATHS[type(request)])
        if response.status == 200:
            return response
        async with response:
            raise self._refusal(response.status, wire.read_error(await response.read()))

    async def _send(self, fields: object, path: str, url: str | None = None) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise Disconnected
        body = msgspec.json.encode(fields)
        data = body if len(body) < 2**20 else io.BytesIO(body)  # aiohttp writes a file in parts, and bytes at once.
        response = await self._session.post((url or self.address.url) + path, data=data, allow_redirects=False)
        self._reading.add(response)
        return response

    def _refusal(self, status: int, error: dict[str, str]) -> SubmeterError:
        message = error["message"]
        if _TOO_LONG_TO_EMBED in message:
            return InvalidRequest("An input is longer than the context. Shorten it.", code="context_length_exceeded")
        if _TEXT_ONLY in message and self.address.engine == "llama.cpp":
            return InvalidRequest("This model reads only text. Remove the other parts.", param="messages")
        if status in (400, 413, 422):
            code = "context_length_exceeded" if _TOO_LONG.search(message) else error.get("code")
            return InvalidRequest(message, code=code, param=error.get("param"))
        log.warning("%s answered %d: %s", self.address.url, status, wire.error_kind(error))
        if status == 429:
            return RateLimited("The model's server is busy. Try again.", code="replica_busy", retry_after_s=1)
        if status >= 500:
            return ReplicaFailed(f"The model's server failed with {status}. Try again.", retry_after_s=1)
        kind = _NotThere if status == 404 else ReplicaFailed
        return kind(f"The model's server answered {status}. Ask the operator to check its `url`, `source` and key.")


async def _await_end(response: aiohttp.ClientResponse) -> None:
    """A connection can be used again only if its response was read to the end, which follows at once or never."""
    if not response.content.is_eof():
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(0.05):
                await response.content.wait_eof()
