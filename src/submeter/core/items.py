"""A history as it is kept: items, each of which can be named, shown and deleted on its own."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from submeter.core.requests import Message, Object


class Item(Struct):
    id: str
    message: Message
    """An assistant's holds one thing: reasoning, content or a single call."""


def item_id(message: Message) -> str:
    kind = "rs" if message.reasoning_content is not None else "fc" if message.tool_calls else "msg"
    return f"{'fco' if message.role == 'tool' else kind}_{secrets.token_hex(16)}"


def itemize(messages: Iterable[Message]) -> list[Item]:
    return [Item(item_id(part), part) for message in messages for part in _split(message)]


def fold(items: Iterable[Item]) -> list[Message]:
    """Chat templates expect the reasoning, text and calls of one turn in one message."""
    messages = []
    for role, group in groupby((item.message for item in items), key=lambda message: message.role):
        run = list(group)
        messages += [_merge(run)] if role == "assistant" and any(part.content is None for part in run) else run
    return messages


def parts_of(content: str | list[Object] | None) -> list[Object]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def content_of(parts: list[Object]) -> str | list[Object]:
    """A lone text is a string, which every server reads, and which shares its cache entry with chat."""
    if len(parts) == 1 and parts[0].get("type") == "text" and isinstance(text := parts[0].get("text"), str):
        return text
    return parts or ""


def _split(message: Message) -> Iterator[Message]:
    if message.role != "assistant":
        yield replace(message, reasoning_content=None, tool_calls=None)
        return
    if message.reasoning_content is not None:
        yield Message("assistant", name=message.name, reasoning_content=message.reasoning_content)
    if message.content or (message.reasoning_content is None and not message.tool_calls):
        yield Message("assistant", message.content or "", message.name)
    yield from (Message("assistant", name=message.name, tool_calls=[call]) for call in message.tool_calls or ())


def _merge(run: list[Message]) -> Message:
    return Message(
        "assistant",
        content_of([part for message in run for part in parts_of(message.content)]),
        run[0].name,
        tool_calls=[call for message in run for call in message.tool_calls or ()] or None,
        reasoning_content="".join(message.reasoning_content or "" for message in run) or None,
    )
