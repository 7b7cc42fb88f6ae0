"""A reply as blocks that follow one another, which is how the Responses and Messages APIs tell it."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from submeter.core.replies import Piece, join
from submeter.core.requests import Object

type Kind = Literal["reasoning", "text", "refusal", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    texts: list[str] = field(default_factory=list)
    logprobs: list[Object] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.texts)


class Step(NamedTuple):
    what: Literal["begin", "more", "end"]
    block: Block
    text: str = ""
    logprobs: tuple[Object, ...] = ()


class Blocks:
    """Fields can arrive interleaved, as when the keyword filter holds a word back, and neither a text nor a call may
    be split. So only reasoning gives way to the next block. Whatever comes beside another block waits for the end."""

    def __init__(self) -> None:
        self.begun: list[Block] = []
        self.finish_reason: str | None = None
        self.stop: str | None = None
        self._open: tuple[Kind, int] | None = None
        self._waiting: dict[tuple[Kind, int], list[Piece]] = {}

    def push(self, pieces: list[Piece]) -> Iterator[Step]:
        for piece in pieces:
            self.finish_reason, self.stop = piece.finish_reason or self.finish_reason, piece.stop or self.stop
            for key, part in _fields(piece):
                self._waiting.setdefault(key, []).append(part)
                if key == self._open or self._may_begin(key, part):
                    yield from self._send(key)

    def close(self) -> Iterator[Step]:
        for key, parts in list(self._waiting.items()):
            if key[0] != "text" or key == self._open or not self.begun or any(part.text for part in parts):
                yield from self._send(key)
        if not self.begun:
            self._waiting["text", 0] = [Piece(0)]
            yield from self._send(("text", 0))
        yield from self._end()

    def _may_begin(self, key: tuple[Kind, int], part: Piece) -> bool:
        """A call's name is whole only once its arguments have begun, and calls keep their order."""
        free = self._open is None or self._open[0] == "reasoning"
        return free and bool(_text(part)) and key == next(other for other in self._waiting if other[0] == key[0])

    def _send(self, key: tuple[Kind, int]) -> Iterator[Step]:
        (part,) = join(self._waiting.pop(key))
        if key != self._open:
            yield from self._end()
            self._open = key
            self.begun.append(block := Block(key[0], len(self.begun)))
            for call in part.tool_calls:
                block.call_id = call.get("id") or f"call_{secrets.token_hex(12)}"
                block.name = call.get("function", {}).get("name", "")
            yield Step("begin", block)
        if _text(part) or part.logprobs:
            yield self._add(_text(part), part.logprobs or [])

    def _add(self, text: str, logprobs: list[Object]) -> Step:
        block = self.begun[-1]
        block.texts.append(text)
        block.logprobs += logprobs
        return Step("more", block, text, tuple(logprobs))

    def _end(self) -> Iterator[Step]:
        if self._open:
            # Clients parse the arguments even of a call that takes none.
            if self._open[0] == "call" and not self.begun[-1].texts and self.finish_reason in ("stop", "tool_calls"):
                yield self._add("{}", [])
            yield Step("end", self.begun[-1])


def _fields(piece: Piece) -> Iterator[tuple[tuple[Kind, int], Piece]]:
    if piece.reasoning:
        yield ("reasoning", 0), Piece(0, reasoning=piece.reasoning)
    if piece.text or (piece.logprobs and not (piece.reasoning or piece.refusal or piece.tool_calls)):
        yield ("text", 0), Piece(0, piece.text, logprobs=piece.logprobs)
    if piece.refusal:
        yield ("refusal", 0), Piece(0, refusal=piece.refusal)
    for call in piece.tool_calls:
        yield ("call", call["index"]), Piece(0, tool_calls=[call])


def _text(part: Piece) -> str:
    arguments = ((call.get("function") or {}).get("arguments") or "" for call in part.tool_calls)
    return part.reasoning or part.text or part.refusal or "".join(arguments)
