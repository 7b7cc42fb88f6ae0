"""Counts a reply's tokens as they pass, and holds the reply to its budget."""

from msgspec.structs import replace

from submeter.core.replies import Chunk, Piece, Usage
from submeter.core.requests import Request
from submeter.core.usage import Answer


class Meter:
    def __init__(self, request: Request | None = None) -> None:
        """With no request, nothing is to be generated."""
        self.budget = (request.max_tokens and request.max_tokens * request.choices) if request else 0
        self.usage = Usage()
        self.overrun = False
        self.answer: Answer | None = None
        self._unfinished = request.choices if request else 0
        self._echoes = self._unfinished if getattr(request, "echo", None) else 0

    @property
    def chargeable(self) -> int:
        """What counts against an allowance is never more than was reserved."""
        return self.usage.completion_tokens if self.budget is None else min(self.usage.completion_tokens, self.budget)

    def count(self, chunk: Chunk) -> list[Piece]:
        """Returns the pieces that are within the budget."""
        if chunk.usage and chunk.usage.completion_tokens:
            usage, slack = chunk.usage, 0
        else:
            generated = self.usage.completion_tokens + sum(not piece.empty for piece in chunk.pieces)
            usage, slack = replace(chunk.usage or self.usage, completion_tokens=generated), self._echoes
        self._unfinished -= sum(bool(piece.finish_reason) for piece in chunk.pieces)
        if self._unfinished > 0 and self.budget is not None and usage.completion_tokens > self.budget + slack:
            usage, self.overrun = replace(usage, completion_tokens=self.budget), True
        self.usage = usage
        return [] if self.overrun else chunk.pieces
