"""A user's prompts, from the rows of a table whose cells are text."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.core.requests import Object

MAX_PROMPTS = 1_000_000
_COLUMNS = ("messages", "prompt", "prompts", "question", "instruction", "query", "input", "text")


class _Turn(msgspec.Struct):
    role: str
    content: str


def read_conversations(rows: Iterable[Mapping[str, str]], column: str | None = None) -> list[list[Object]]:
    conversations, name = [], None
    for number, row in enumerate(islice(rows, MAX_PROMPTS + 1), 1):
        if number > MAX_PROMPTS:
            raise InvalidRequest(f"The dataset has over {MAX_PROMPTS:,} rows. Give a sample of it.")
        name = name or _column(list(row), column)
        if cell := row.get(name, "").strip():
            chat = name.strip().casefold() == "messages"
            conversations.append(_turns(cell, number) if chat else [{"role": "user", "content": cell}])
    if not conversations:
        raise InvalidRequest("The dataset has no prompts. Give a `prompt` header with one prompt in each row below it.")
    return conversations


def _column(names: list[str], chosen: str | None) -> str:
    for wanted in [chosen] if chosen else _COLUMNS:
        for name in names:
            if name.strip().casefold() == wanted.strip().casefold():
                return name
    header = ", ".join(map(repr, names))[:300]
    raise InvalidRequest(f"The dataset has no {chosen or 'prompt'!r} column. Choose one of {header} with --column.")


def _turns(cell: str, number: int) -> list[Object]:
    try:
        turns = msgspec.json.decode(cell, type=Annotated[list[_Turn], msgspec.Meta(min_length=1)])
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"Row {number}: {error}. `messages` is a JSON list of `role` and `content`.") from None
    if len(turns) > 1 and turns[-1].role == "assistant":  # Training data ends with the answer.
        turns.pop()
    return [msgspec.structs.asdict(turn) for turn in turns]
