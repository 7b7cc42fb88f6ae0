"""Errors that a caller is meant to read. Each message says what to do next."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

_MAX_CHARACTERS = 20_000


class SubmeterError(Exception):
    """A refusal or failure, with the fields of an OpenAI error."""

    status: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"

    def __init__(
        self, message: str, *, code: str | None = None, param: str | None = None, retry_after_s: float | None = None
    ) -> None:
        """Give `retry_after_s` only where the same request can succeed if it is sent again."""
        if len(message) > _MAX_CHARACTERS:  # It quotes something huge. The cause and the advice are at its ends.
            message = f"{message[:500]}…{message[-500:]}"
        super().__init__(message)
        self.retry_after_s = retry_after_s
        self.message = _encodable(message)
        self.code = code
        self.param = param and _encodable(param[:200])

    def body(self) -> dict[str, dict[str, str | None]]:
        return {"error": {"message": self.message, "type": self.type, "param": self.param, "code": self.code}}


def _encodable(text: str) -> str:
    """It may quote half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


class InvalidRequest(SubmeterError):
    status = 400
    type = "invalid_request_error"


class Unauthenticated(SubmeterError):
    status = 401
    type = "authentication_error"


class Forbidden(SubmeterError):
    status = 403
    type = "permission_error"


class NotFound(SubmeterError):
    status = 404
    type = "not_found_error"


class Conflict(SubmeterError):
    status = 409
    type = "conflict_error"


class TooLarge(InvalidRequest):
    status = 413


class RateLimited(SubmeterError):
    status = 429
    type = "rate_limit_error"


class ReplicaFailed(SubmeterError):
    status = 502


class Unavailable(SubmeterError):
    status = 503


def missing_extra(extra: str, feature: str) -> Unavailable:
    return Unavailable(
        f"{feature} requires the `{extra}` extra. Reinstall Submeter with it, or in a checkout: make run EXTRAS={extra}"
    )


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise missing_extra(extra, feature) from None
