"""Reads one reply from a replica, and makes up for what other people's servers leave out."""

from submeter.core import wire
from submeter.core.errors import InvalidRequest, ReplicaFailed
from submeter.core.replies import Chunk, Piece, Usage

BYTES_PER_TOKEN = 4
"""For estimates, where no tokenizer is at hand."""


class ReplyReader:
    def __init__(self, choices: int) -> None:
        self.finished = 0
        self._choices = choices
        self._call_ids: dict[int, list[object]] = {}
        """For each choice that has appeared."""

    def chunk(self, data: bytes) -> Chunk:
        chunk = wire.read_chunk(data)
        for piece in chunk.pieces:
            if not 0 <= piece.index < self._choices:
                raise ReplicaFailed("The model's server sent a choice that was not asked for. Tell the operator.")
            self.finished += bool(piece.finish_reason)
            _number_calls(piece, self._call_ids.setdefault(piece.index, []))
        return chunk

    def whole(self, data: bytes) -> Chunk:
        chunk = self.chunk(data)
        self.check_complete()
        for piece in chunk.pieces:
            piece.finish_reason = piece.finish_reason or "stop"
        if chunk.usage is None:
            size = sum(len(f"{piece.text}{piece.reasoning}{piece.tool_calls or ''}".encode()) for piece in chunk.pieces)
            chunk.usage = Usage(completion_tokens=-(-size // BYTES_PER_TOKEN))
        return chunk

    def check_complete(self) -> None:
        if not self._call_ids:
            raise ReplicaFailed("The model's server answered with no choices. Tell the operator.")
        if len(self._call_ids) < self._choices:
            message = (
                f"This model's server gave {len(self._call_ids)} of {self._choices} replies. Ask for one at a time."
            )
            raise InvalidRequest(message, code="unsupported_parameter", param="n")


def _number_calls(piece: Piece, ids: list[object]) -> None:
    """Without an index, a new id or a name starts a new call."""
    for call in piece.tool_calls:
        if type(call.get("index")) is not int:
            named = (call.get("function") or {}).get("name")
            if not ids or (call["id"] != ids[-1] if call.get("id") else named):
                ids.append(call.get("id"))
            call["index"] = len(ids) - 1
