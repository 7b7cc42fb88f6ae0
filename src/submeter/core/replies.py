"""A reply as it passes through Submeter, whichever API asked for it: a stream of chunks."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated

from msgspec import Meta, Struct

from submeter.core.requests import Object

CALL_TEXTS = {"function": "arguments", "custom": "input"}
"""For each kind of tool call, the field that holds its text."""
Tokens = Annotated[int, Meta(ge=0, le=2**40)]
"""A count that a replica reports. One that the database cannot hold would stop the ledger for everyone."""


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_tokens: int = 0
    """The prompt tokens that a replica already had in its cache."""


class Piece(Struct, omit_defaults=True):
    """A part of one choice, or all of it."""

    index: int
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    tool_calls: list[Object] = []
    """As the chat API streams them: fragments, each with the `index` of its call."""
    logprobs: list[Object] | None = None
    """One entry per token, in the chat API's form."""
    finish_reason: str | None = None
    stop: str | None = None
    """The stop string that ended it, where the engine says."""

    @property
    def empty(self) -> bool:
        return not (self.text or self.reasoning or self.refusal or self.tool_calls or self.logprobs)


class Chunk(Struct):
    pieces: list[Piece]
    usage: Usage | None = None
    """The reply's usage so far."""
    vectors: list[bytes] = []
    """An embedding model's whole reply, as little-endian float32."""


def join(pieces: Iterable[Piece]) -> list[Piece]:
    """One piece for each choice."""
    ordered = sorted(pieces, key=lambda piece: piece.index)
    return [_join_choice(list(parts)) for _, parts in groupby(ordered, key=lambda piece: piece.index)]


def _join_choice(parts: list[Piece]) -> Piece:
    if len(parts) == 1 and not parts[0].tool_calls:
        return parts[0]
    scored = [part.logprobs for part in parts if part.logprobs is not None]
    return Piece(
        parts[0].index,
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        refusal="".join(part.refusal for part in parts),
        tool_calls=_join_calls(fragment for part in parts for fragment in part.tool_calls),
        logprobs=[entry for entries in scored for entry in entries] if scored else None,
        finish_reason=next((part.finish_reason for part in parts if part.finish_reason), None),
        stop=parts[-1].stop,
    )


def _join_calls(fragments: Iterable[Object]) -> list[Object]:
    calls = []
    for index, group in groupby(sorted(fragments, key=lambda call: call["index"]), key=lambda call: call["index"]):
        parts = list(group)
        call = {key: value for part in reversed(parts) for key, value in part.items() if value}
        for kind, field in CALL_TEXTS.items():
            if bodies := [part[kind] for part in parts if part.get(kind)]:
                name = "".join(dict.fromkeys(body.get("name") or "" for body in bodies))  # Some servers repeat it.
                call[kind] = {"name": name, field: "".join(body.get(field) or "" for body in bodies)}
        calls.append({"type": "function", **call, "index": index})
    return calls
