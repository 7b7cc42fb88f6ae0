"""A worker's HTTP server: authentication, the health check and graceful shutdown, for any kind of model."""

import asyncio
import hmac
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from submeter.core.errors import SubmeterError, Unauthenticated, Unavailable
from submeter.core.requests import MAX_BODY_BYTES
from submeter.core.worker import Ready, WorkerSpec

STEP_TIMEOUT_S = 300
"""The health check fails while a step has run for longer than this."""


class Service(Protocol):
    context_tokens: int
    concurrency: int
    precision: str
    fallback_reason: str

    @property
    def step_started_at(self) -> float | None: ...

    def get_routes(self) -> list[web.RouteDef]: ...

    async def run(self, model_thread: Executor) -> None:
        """Runs steps until `stop` is called."""

    def stop(self) -> None: ...


async def run_server(
    spec: WorkerSpec, load_service: Callable[[WorkerSpec], Service], report_ready: Callable[[Ready], None]
) -> None:
    loop = asyncio.get_running_loop()
    # One thread loads and runs the model, since OpenMP starts a thread pool for each thread that calls it.
    with ThreadPoolExecutor(1) as model_thread:
        service = await loop.run_in_executor(model_thread, load_service, spec)
        active_requests: set[int] = set()
        application = create_application(spec, service, active_requests)
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener, backlog=1024).start()

        async def drain_requests() -> None:
            await terminated.wait()
            while active_requests:  # Health checks are still answered meanwhile.
                await asyncio.sleep(0.05)
            await runner.cleanup()
            service.stop()

        terminated = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        drain_task = loop.create_task(drain_requests())
        port = listener.getsockname()[1]
        report_ready(
            Ready(port, service.context_tokens, service.concurrency, service.precision, service.fallback_reason)
        )
        await service.run(model_thread)
        await drain_task


def create_application(spec: WorkerSpec, service: Service, active_requests: set[int]) -> web.Application:
    @web.middleware
    async def authenticate_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        active_requests.add(id(request))
        try:
            authorization = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(authorization, f"Bearer {spec.secret}".encode()):
                raise Unauthenticated("This is a replica. Call the Submeter server.")
            return await handler(request)
        except SubmeterError as error:
            return web.json_response(error.body(), status=error.status)
        finally:
            active_requests.remove(id(request))

    async def check_health(_: web.Request) -> web.Response:
        started_at = service.step_started_at
        if started_at is not None and time.monotonic() - started_at > STEP_TIMEOUT_S:
            raise Unavailable(f"The engine's current step has run for over {STEP_TIMEOUT_S} s.")
        model = {"id": spec.source, "object": "model", "precision": service.precision}
        return web.json_response({"object": "list", "data": [model]})

    application = web.Application(middlewares=[authenticate_request], client_max_size=2 * MAX_BODY_BYTES)
    application.add_routes([web.get("/v1/models", check_health), *service.get_routes()])
    return application
