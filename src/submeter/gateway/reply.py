"""A reply on its way to the client."""

from submeter.core.replies import Piece, join
from submeter.gateway.keywords.matching import Keywords
from submeter.gateway.keywords.replies import FILTERED, ChoiceFilter


class Reply:
    """The pieces that end the last choice wait in `ending`, so a client sees no end before its charge is durable."""

    def __init__(self, choices: int, keywords: Keywords | None) -> None:
        self.ending: list[Piece] = []
        self.complete = True
        """Every choice that has ended did so of the model's own accord, or at its length."""
        self.filtered = False
        self._open = set(range(choices))
        self._filters = [ChoiceFilter(keywords) for _ in range(choices)] if keywords else None
        self._passed: list[Piece] = []

    @property
    def cut_short(self) -> bool:
        """Whatever the model still generates would be thrown away."""
        return self.filtered and not self._open

    def push(self, pieces: list[Piece]) -> list[Piece]:
        """Returns the pieces to send on now."""
        passed = []
        for piece in pieces:
            if piece.index in self._open:
                piece = self._filters[piece.index].push(piece) if self._filters else piece
                if piece.finish_reason:
                    self._open.remove(piece.index)
                    self.filtered |= piece.finish_reason == FILTERED
                    self.complete &= piece.finish_reason in ("stop", "length", "tool_calls")
                if piece.finish_reason or not piece.empty:
                    passed.append(piece)
        self._passed += passed
        if self._open:
            return passed
        self.ending += passed
        return []

    def close(self, reason: str) -> None:
        """Ends the choices that the model did not."""
        if self._open:
            self.complete = False
            self.push([Piece(index, finish_reason=reason) for index in sorted(self._open)])

    def whole(self) -> list[Piece]:
        return join(self._passed)
