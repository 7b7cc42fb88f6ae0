"""Reads a batch's file. A fault in a line's envelope fails the batch; a fault in its request fails that line alone."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from submeter import tables
from submeter.core.errors import InvalidRequest
from submeter.core.jobs import MAX_LINES, Line
from submeter.core.requests import ROUTES, EmbeddingRequest, Request, parse

MAX_ERRORS = 100


class _Envelope(Struct):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)]
    method: Literal["POST", "post"]
    url: str
    body: Raw


class Intake:
    def __init__(self, path: Path, endpoint: str) -> None:
        self.errors: list[dict[str, Any]] = []
        self.asked: Counter[tuple[str, int | None]] = Counter()
        """How many replies are wanted, by endpoint and `max_tokens`."""
        self._path, self._endpoint = path, endpoint
        self._seen: dict[str, int] = {}
        self._inputs = 0

    def lines(self) -> Iterator[Line]:
        try:
            for number, text in tables.read_lines(self._path):
                line = self._read(number, text)
                if len(self._seen) > MAX_LINES or self._inputs > MAX_LINES:
                    raise InvalidRequest(f"A batch may hold {MAX_LINES:,} requests, or texts to embed. Split it.")
                if len(self.errors) == MAX_ERRORS:
                    return
                if line and not self.errors:
                    yield line
        except InvalidRequest as error:
            self._fault(None, "invalid_file", error.message)
        if not (self._seen or self.errors):
            self._fault(None, "empty_file", "The file has no requests.")

    def _read(self, number: int, text: str) -> Line | None:
        try:
            envelope = msgspec.json.decode(text, type=_Envelope)
        except (ValueError, RecursionError) as error:
            if not (self._seen or self.errors) and text.lstrip().startswith("["):
                raise InvalidRequest("The file is a JSON array. Save it as JSONL: one object on each line.") from None
            shape = "Each line must be one JSON object with custom_id, method, url and body."
            self._fault(number, "invalid_json_line", f"Line {number}: {str(error)[:200]}. {shape}")
            return None
        if (first := self._seen.setdefault(envelope.custom_id, number)) != number:
            message = f"Line {number} repeats the custom_id of line {first}. Make each one different."
            self._fault(number, "duplicate_custom_id", message, "custom_id")
            return None
        if envelope.url != self._endpoint:
            message = f"Line {number} has the url `{envelope.url[:100]}`, but the batch is for {self._endpoint}."
            self._fault(number, "mismatched_url", message, "url")
            return None
        self._count(body := bytes(envelope.body))
        return Line(number, envelope.custom_id, body)

    def _count(self, body: bytes) -> None:
        try:
            request: Request | EmbeddingRequest = parse(body, ROUTES[self._endpoint])
            if isinstance(request, EmbeddingRequest):
                self._inputs += len(request.texts)
                self.asked[request.model[:201], 0] += 1
            else:
                longest = request.max_tokens or getattr(request, "max_completion_tokens", None)
                self.asked[request.model[:201], longest] += request.choices
        except InvalidRequest:
            pass

    def _fault(self, line: int | None, code: str, message: str, param: str | None = None) -> None:
        self.errors.append({"code": code, "line": line, "message": message, "param": param})
