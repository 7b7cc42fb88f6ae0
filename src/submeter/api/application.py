"""The ASGI application. A caller is identified, and a body's size bounded, before any route reads anything."""

import contextlib
from collections.abc import AsyncIterator
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from submeter.api import (
    account,
    audit,
    batches,
    capacity,
    conversations,
    custom_models,
    files,
    fleet,
    metrics,
    probes,
    prompt,
    records,
    tenants,
    tuning,
)
from submeter.api.bare import BARE, with_bare_routes
from submeter.api.connection import bounded, cache_headers, read_body, shallow, while_connected
from submeter.api.errors import ANTHROPIC_PATH, error_response
from submeter.api.exchange import Exchange, Handler
from submeter.api.monitor import Monitor
from submeter.api.responses import routes as responses
from submeter.api.services import Services
from submeter.api.signin import routes as signin
from submeter.api.signin.browsers import Browsers
from submeter.control.chores import every
from submeter.core.errors import SubmeterError
from submeter.core.jobs import MAX_FILE_BYTES
from submeter.core.requests import MAX_BODY_BYTES, parse
from submeter.gateway.call import Call
from submeter.gateway.sessions import Sessions
from submeter.logs import serving
from submeter.store.sessions import SessionStore

OPEN_PATHS = frozenset({"/health", "/ready", metrics.PATH, "/docs", "/openapi.json", *signin.PATHS})
SWEEP_S = 3600
_BODY_BYTES = dict.fromkeys(OPEN_PATHS, 2**20) | dict.fromkeys(
    ("/v1/files", "/v1/custom-models"), MAX_FILE_BYTES + 2**16
)
_PARTS = (account, conversations, files, batches, prompt, tuning, custom_models, tenants, capacity, fleet, probes)


class Application:
    def __init__(self, services: Services, console: ASGIApp) -> None:
        self._services, self._console = services, console
        settings, store = services.settings, SessionStore(services.database)
        operators = settings.oidc.operator_groups if settings.oidc else frozenset()
        sessions = Sessions(store, services.catalog, services.access, operators, settings.session_s, services.clock)
        self._browsers = Browsers(sessions, settings.public_url)
        self.routes = _build_routes(services, self._browsers)
        self._monitor = Monitor(services)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._monitor.running(), every(SWEEP_S, self._browsers.sessions.sweep, self._services.clock):
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, path, headers = self._services, scope["path"], dict(scope["headers"])
        exchange = Exchange(scope, send, handler := _handler(scope), services.clock())
        serving.set(exchange)
        send, told = exchange.send, {"request-id": exchange.id} if path.startswith(ANTHROPIC_PATH) else {}
        try:
            if handler == "console":
                return await self._console(scope, receive, send)
            if services.fleet.stale and path not in ("/health", metrics.PATH):
                await services.fleet.freshen()
            key = _authorization(headers)
            has_cookie = not key and b"cookie" in headers and self._browsers.read(Request(scope), "session")
            if path not in OPEN_PATHS or (path == metrics.PATH and (key or has_cookie)):
                visit = await self._browsers.visit(Request(scope)) if has_cookie else None
                scope["caller"] = exchange.caller = visit.caller if visit else services.access.authenticate(key)
            receive = bounded(receive, int(headers.get(b"content-length", 0)), _BODY_BYTES.get(path, MAX_BODY_BYTES))
            if handler == "bare":
                call = exchange.call = Call(scope["caller"], services.clock(), exchange.id, told, cache_headers(scope))
                services.pipeline.rates.admit(call)
                kind, answer = BARE[path]
                asked: object = parse(await read_body(receive), kind)
                await while_connected(receive, answer(services.pipeline, call, asked, send))
            else:
                if "json" in Request(scope).headers.get("content-type", "").partition(";")[0].lower():
                    receive = shallow(receive)
                writes = exchange.caller and scope["method"] not in ("GET", "HEAD")
                with contextlib.suppress(Exception):  # Starlette raises again what `_answer` has dealt with.
                    await self.routes(scope, receive, audit.audited(services, scope, send) if writes else send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = error_response(error, path, told)
            if not exchange.status:
                await response(scope, receive, send)
        finally:
            self._monitor.note(exchange)


def _handler(scope: Scope) -> Handler:
    if (path := scope["path"]) in BARE and scope["method"] == "POST":
        return "bare"
    return "console" if path == "/" or path.startswith("/console/") else "routes"


def _build_routes(services: Services, browsers: Browsers) -> FastAPI:
    routes = FastAPI(
        title="Submeter",
        version=version("submeter"),
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # Its own would export paths and queries.
    )
    routes.state.services = services
    built = (records.build_router(), signin.build_router(browsers, services.settings.oidc))
    for router in (*(part.router for part in _PARTS), responses.router, audit.router, metrics.router, *built):
        routes.include_router(router)
    routes.get("/docs", include_in_schema=False)(_show_docs)
    for kind in (SubmeterError, RequestValidationError, HTTPException, Exception):
        routes.add_exception_handler(kind, _answer)
    described = routes.openapi
    routes.openapi = cache(lambda: with_bare_routes(described()))  # type: ignore[method-assign]
    return routes


async def _show_docs() -> Response:
    return RedirectResponse("/#/api")


async def _answer(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope["path"])


def _authorization(headers: dict[bytes, bytes]) -> str:
    """Empty if there is no key. Anthropic's clients send it in a header of their own, and a proxy may add `Basic`."""
    if (given := headers.get(b"authorization", b""))[:6].lower() != b"bearer":
        given = b"Bearer " + headers[b"x-api-key"] if b"x-api-key" in headers else b""
    return given.decode("latin-1")
