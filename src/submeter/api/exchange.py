"""One HTTP request and its answer: the headers that every answer gets, and what is noted for metrics and logs."""

import time
from collections.abc import Awaitable
from typing import Literal

from starlette.types import Message, Scope, Send

from submeter.gateway.access import Caller
from submeter.gateway.call import Call, new_request_id

type Handler = Literal["console", "bare", "routes"]
_INERT = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'; sandbox"),
]
"""Answers quote files and other text from users. None of it may run as a page, beside the console's cookie."""
_PRIVATE = [*_INERT, (b"cache-control", b"no-store"), (b"referrer-policy", b"no-referrer")]


class Exchange:
    __slots__ = ("_send", "_started", "at", "call", "caller", "code", "ended", "handler", "id", "scope", "status")

    def __init__(self, scope: Scope, send: Send, handler: Handler, now: float) -> None:
        self.scope, self._send, self.handler, self.at = scope, send, handler, now
        self.id, self._started = new_request_id(now), time.monotonic()
        self.status = 0
        """Until an answer begins."""
        self.code: str | None = None
        """That of its error. A stream may have one after a status of 200."""
        self.ended = False
        self.caller: Caller | None = None
        self.call: Call | None = None

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def route(self) -> str | None:
        """The template alone. A path or a query may hold anything, even a key."""
        if self.handler == "routes":
            return getattr(self.scope.get("route"), "path_format", None)
        return self.scope["path"] if self.handler == "bare" else None

    def send(self, message: Message) -> Awaitable[None]:
        if not self.status:
            self.status, headers = message["status"], message.get("headers", ())
            if self.handler == "bare":  # Nothing caches the answer to a POST.
                headers = [*headers, *_INERT]
            elif self.handler == "routes":
                headers = [*headers, *_PRIVATE]
            message["headers"] = [*headers, (b"x-request-id", self.id.encode())]
        return self._send(message)
