"""One line of a training file, as a conversation."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from submeter.core.errors import InvalidRequest
from submeter.core.nesting import check_nesting
from submeter.core.requests import Message, Object

MAX_MESSAGES = 1000
_SHAPES = 'Write each example on one line, as {"prompt": "...", "completion": "..."} or {"messages": [...]}.'
_MESSAGE = "Give each a `content` and a `role`: system, user, assistant or tool."


class _Turn(Message):
    weight: Literal[0, 1] | None = None
    """0 keeps a reply as context, and does not teach it."""


class _Chat(Struct):
    messages: Annotated[list[Object], Meta(max_length=MAX_MESSAGES)]


class _Pair(Struct):
    prompt: str | int
    completion: str | int


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    taught: list[int]
    """The indices of the replies to learn."""
    ignored_fields: set[str]


def read_conversation(line: str) -> Conversation:
    check_nesting(line.encode())
    try:
        fields = _folded(msgspec.json.decode(line, type=Object))
        if fields.keys() & {"tools", "functions"}:
            raise InvalidRequest("It offers `tools`, which training does not support. Remove them.")
        turns, used = (_chat(fields), _Chat) if "messages" in fields else (_pair(fields), _Pair)
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"{str(error)[:200]}. {_SHAPES}") from None
    # No request asks for a greeting that opens the conversation, so that is context too.
    taught = [index for index, turn in enumerate(turns) if index and turn.role == "assistant" and turn.weight != 0]
    if not taught:
        raise InvalidRequest("It has no `assistant` reply to learn. Add one, or remove the line.")
    if any(_blank(turns[index].content) and not turns[index].tool_calls for index in taught):
        raise InvalidRequest("The reply is empty. Fill it in, or remove the line.")
    return Conversation(list(turns), taught, fields.keys() - set(used.__struct_fields__))


def _folded(record: Object) -> Object:
    """A table that is saved as JSONL brings its headings as they were typed, and a null for each empty cell."""
    given = [(name.strip().lower(), value) for name, value in record.items() if value is not None]
    if len(fields := dict(given)) < len(given):
        raise InvalidRequest("Two of its fields have the same name, but for letter case or spaces. Remove one.")
    return fields


def _chat(fields: Object) -> list[_Turn]:
    if "completion" in fields:
        raise InvalidRequest("It has both `messages` and `completion`. Make the completion the last message.")
    records = list(map(_folded, msgspec.convert(fields, _Chat).messages))
    turns = []
    for number, record in enumerate(records, 1):
        if "role" in record:
            record["role"] = str(record["role"]).strip().lower()
        try:
            turns.append(turn := msgspec.convert(record, _Turn))
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Message {number}: {str(error)[:200]}. {_MESSAGE}") from None
        if turn.content is None and not turn.tool_calls:
            raise InvalidRequest(f"Message {number} has no text. {_MESSAGE}")
    return turns


def _pair(fields: Object) -> list[_Turn]:
    pair = msgspec.convert(fields, _Pair)
    if _blank(pair.prompt):
        raise InvalidRequest("The prompt is empty. Fill it in, or remove the line.")
    return [_Turn("user", str(pair.prompt)), _Turn("assistant", str(pair.completion))]


def _blank(content: Any) -> bool:
    return content in (None, []) or not str(content).strip()
