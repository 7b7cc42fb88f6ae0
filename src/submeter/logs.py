"""The server's log. Each line names the request that it was written for, and none may hold a prompt or a key."""

import asyncio
import contextlib
import logging
import re
import select
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Protocol

import msgspec

from submeter.settings import Settings

_FLUSH_S = 0.2
_KEYS = r"\bsk-[\w-]{20,}|(?<=Bearer )[^\s'\"]+"
"""Our own, and any in a header: some of aiohttp's errors print those of their request."""
_QUOTE_NO_DATA = (OSError, ImportError, NameError, AttributeError)
"""Other errors' messages may quote what was being worked on, as SQLAlchemy's do a statement's parameters."""

_requests = logging.getLogger("submeter.requests")


class Served(Protocol):
    id: str
    code: str | None
    ended: bool
    """A task that a request started may go on for days, and then it is no longer that request's."""


serving: ContextVar[Served | None] = ContextVar("serving", default=None)


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings))
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    logging.getLogger("submeter").setLevel(logging.INFO)
    _requests.setLevel(logging.INFO if settings.log_requests else logging.WARNING)


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._as_json = settings.json_logs
        self._secrets = re.compile("|".join([_KEYS, *map(re.escape, settings.chosen_secrets)]))

    def format(self, record: logging.LogRecord) -> str:
        message, served = record.getMessage(), serving.get()
        if record.name == "asyncio":  # Its further lines print the task, with its error's message.
            message = message.partition("\n")[0]
        texts = {"message": message}
        if error := record.exc_info and record.exc_info[1]:
            texts["traceback"] = _frames(error, set())
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            **({"request_id": served.id} if served and not served.ended else {}),
            **{
                name: self._secrets.sub("[secret]", text).encode(errors="replace").decode()
                for name, text in texts.items()
            },
        }
        return _written(line, self._as_json).decode()


class RequestLog:
    """One line for each request. It goes round `logging` and is written in groups, to cost requests little."""

    def __init__(self, settings: Settings) -> None:
        self.enabled = _requests.isEnabledFor(logging.INFO)
        self._as_json, self._pending = settings.json_logs, bytearray()

    def add(self, fields: dict[str, Any]) -> None:
        head = {"time": datetime.now(UTC), "level": "info", "logger": _requests.name, "message": "request"}
        line = _written(head | fields, self._as_json)
        if len(self._pending) + len(line) >= select.PIPE_BUF:  # Past this, a pipe may mix several processes' lines.
            self.flush()
        if not self._pending:
            asyncio.get_running_loop().call_later(_FLUSH_S, self.flush)
        self._pending += line + b"\n"

    def flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        if pending:
            with contextlib.suppress(OSError):  # As in `logging`, a log that nobody reads stops nothing.
                sys.stderr.buffer.write(pending)
                sys.stderr.buffer.flush()


def _written(line: dict[str, Any], as_json: bool) -> bytes:
    if as_json:
        return msgspec.json.encode(line)
    words = [f"{line.pop('time').astimezone():%H:%M:%S}", line.pop("level").upper(), line.pop("message")]
    frames, _ = line.pop("traceback", None), line.pop("logger")
    words += [f"{name}={value}" for name, value in line.items() if value is not None]
    return "\n".join(filter(None, [" ".join(words), frames])).encode()


def _frames(error: BaseException, seen: set[int]) -> str:
    """Where it was raised, and its type, after those of its causes."""
    seen.add(id(error))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    causes = [cause, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]
    kind = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    own = "".join(traceback.format_tb(error.__traceback__)) + kind
    own += f": {error}" if isinstance(error, _QUOTE_NO_DATA) else ""
    return "\nwhich led to:\n".join([*(_frames(each, seen) for each in causes if each and id(each) not in seen), own])
