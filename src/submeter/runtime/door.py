"""A proxy in front of an engine that listens on loopback. Only calls with the launch's secret get through."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from submeter.core.adapter_cache import local_adapter
from submeter.core.errors import SubmeterError, Unauthenticated
from submeter.core.status import Address

_PASSED = ("Authorization", "Accept", "Content-Type", "Content-Length")


class Door:
    def __init__(self, engine: Address, cache_dir: Path) -> None:
        self._engine, self._url, self._cache_dir = engine, URL(engine.url), cache_dir
        self.calls = 0

    @contextlib.asynccontextmanager
    async def open(self, host: str) -> AsyncIterator[str]:
        """Gives the URL that stands for the engine's."""
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, skip_auto_headers=["Accept-Encoding"]
        ) as session:
            server = web.Server(partial(self._handle, session), handler_cancellation=True, access_log=None)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            try:
                listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
                await web.SockSite(runner, listener, backlog=1024).start()
                yield str(self._url.with_host(host).with_port(listener.getsockname()[1]))
            finally:
                await runner.cleanup()

    async def _handle(self, session: aiohttp.ClientSession, request: web.BaseRequest) -> web.StreamResponse:
        self.calls += 1
        try:
            offered = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(offered, self._engine.headers["Authorization"].encode()):
                raise Unauthenticated("This is a replica. Call the Submeter server.")
            return await self._pass_on(session, request)
        except SubmeterError as error:
            return web.json_response(error.body(), status=error.status)
        except aiohttp.ClientError, ConnectionError:
            if request.transport:  # The gateway must see what it would have seen of the engine itself.
                request.transport.close()
            return web.Response(status=502)
        finally:
            self.calls -= 1

    async def _pass_on(self, session: aiohttp.ClientSession, request: web.BaseRequest) -> web.StreamResponse:
        headers = {name: request.headers[name] for name in _PASSED if name in request.headers}
        body: object = request.content if request.body_exists else None
        if request.path == "/v1/load_lora_adapter":
            fields = await request.json()
            folder = await asyncio.to_thread(local_adapter, fields["lora_path"], self._cache_dir)
            body, headers = aiohttp.JsonPayload(fields | {"lora_path": str(folder)}), self._engine.headers
        url = self._url.with_path(request.path)
        async with session.request(request.method, url, headers=headers, data=body, allow_redirects=False) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
            await response.write_eof()
            return response
