"""The one place where an error becomes an HTTP answer."""

import errno
import logging
import math
from collections.abc import Mapping

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from submeter.core.errors import InvalidRequest, SubmeterError, Unavailable
from submeter.core.fields import explain
from submeter.logs import serving

ANTHROPIC_PATH = "/v1/messages"
_BASE_URLS = " An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}

log = logging.getLogger(__name__)


def understand(cause: Exception) -> SubmeterError:
    """What the client is told. Its code is noted for the metrics and the log."""
    error = _translated(cause)
    if served := serving.get():
        served.code = str(error.code or error.type)
    return error


def _translated(error: Exception) -> SubmeterError:
    if isinstance(error, SubmeterError):
        return error
    if isinstance(error, RequestValidationError):
        if any(problem["type"] == "json_invalid" or isinstance(problem["input"], bytes) for problem in error.errors()):
            return InvalidRequest("Send valid JSON, with the header `Content-Type: application/json`.")
        return explain([{**problem, "loc": problem["loc"][1:]} for problem in error.errors()])
    if isinstance(error, RecursionError | UnicodeEncodeError):
        return InvalidRequest("The request is nested too deeply, or holds half a surrogate pair. Correct it.")
    if isinstance(error, ClientDisconnect):
        return InvalidRequest("The request was cut short. Send it again.", code="client_disconnected")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        log.error("A disk is full: %s", error)
        return Unavailable("The server's disk is full. Tell the operator.", code="store_unavailable", retry_after_s=10)
    if isinstance(error, HTTPException):
        hint = _BASE_URLS * (error.status_code == 404)
        return InvalidRequest(f"{error.detail.rstrip('.')}. /docs lists the routes and what they take.{hint}")
    log.error("A request failed", exc_info=error)
    return SubmeterError("The server failed. Its log has the details.", code="internal_error")


def anthropic_body(error: SubmeterError, status: int) -> dict[str, object]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": error.body()["error"] | {"type": kind}}


def error_response(cause: Exception, path: str, headers: Mapping[str, str] | None = None) -> Response:
    if isinstance(cause, HTTPException) and isinstance(cause.__cause__, SubmeterError):  # Raised as a body was read.
        cause = cause.__cause__
    error = understand(cause)
    advice = {"x-should-retry": "false"}
    if error.retry_after_s is not None:
        advice = {"x-should-retry": "true", "retry-after": str(math.ceil(error.retry_after_s))}
    status = cause.status_code if isinstance(cause, HTTPException) else error.status
    body = anthropic_body(error, status) if path.startswith(ANTHROPIC_PATH) else error.body()
    return Response(msgspec.json.encode(body), status, {**(headers or {}), **advice}, "application/json")
