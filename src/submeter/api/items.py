"""The items of responses and conversations, to and from chat messages."""

from typing import Annotated, Literal

from fastapi import Depends, Query
from msgspec import Struct

from submeter.api.listing import listed
from submeter.api.parts import calling, given, read_tagged, unsupported
from submeter.core.errors import NotFound
from submeter.core.items import Item, content_of, itemize, parts_of
from submeter.core.requests import Message, Object
from submeter.store.paging import Page


class _Part(Struct):
    """Unknown fields of parts and items are ignored: clients send whole outputs back, annotations and all."""

    def chat(self, where: str) -> Object:
        raise NotImplementedError


class _Text(_Part):
    text: str

    def chat(self, where: str) -> Object:
        return {"type": "text", "text": self.text}


class _Refusal(_Part):
    refusal: str

    def chat(self, where: str) -> Object:
        return {"type": "text", "text": self.refusal}


class _Image(_Part):
    image_url: str | None = None
    detail: str | None = None

    def chat(self, where: str) -> Object:
        if not self.image_url:
            raise unsupported(where, "Send the image as `image_url`.")
        return {"type": "image_url", "image_url": given(url=self.image_url, detail=self.detail)}


class _File(_Part):
    file_data: str | None = None
    filename: str | None = None

    def chat(self, where: str) -> Object:
        if not self.file_data:
            raise unsupported(where, "Send the file as `file_data`.")
        return {"type": "file", "file": given(file_data=self.file_data, filename=self.filename)}


_PARTS: dict[str, type[_Part]] = {
    **dict.fromkeys(("input_text", "output_text", "text"), _Text),
    "refusal": _Refusal,
    "input_image": _Image,
    "input_file": _File,
}


def _content(content: str | list[Object], where: str) -> str | list[Object]:
    if isinstance(content, str):
        return content
    places = (f"{where}[{index}]" for index in range(len(content)))
    return content_of([read_tagged(part, _PARTS, at).chat(at) for part, at in zip(content, places, strict=True)])


class _Given(Struct):
    def message(self, where: str) -> Message:
        raise NotImplementedError


class _Said(_Given):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Object]

    def message(self, where: str) -> Message:
        return Message(self.role, _content(self.content, f"{where}.content"))


class _Call(_Given):
    call_id: str
    name: str
    arguments: str

    def message(self, where: str) -> Message:
        return calling(self.call_id, self.name, self.arguments)


class _Result(_Given):
    call_id: str
    output: str | list[Object]

    def message(self, where: str) -> Message:
        return Message("tool", _content(self.output, f"{where}.output"), tool_call_id=self.call_id)


class _Reasoning(_Given):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None
    encrypted_content: str | None = None

    def message(self, where: str) -> Message:
        if self.encrypted_content and not self.content:
            raise unsupported(f"{where}.encrypted_content", "Only its maker can read it. Leave the item out.")
        return Message("assistant", reasoning_content="".join(part.text for part in self.content or self.summary or ()))


_ITEMS: dict[str, type[_Given]] = {
    "message": _Said,
    "function_call": _Call,
    "function_call_output": _Result,
    "reasoning": _Reasoning,
}


def read_items(items: list[Object], param: str) -> list[Item]:
    """They get new ids, since a client's need not be unique."""
    places = (f"{param}[{index}]" for index in range(len(items)))
    return itemize(read_tagged(item, _ITEMS, at, "message").message(at) for item, at in zip(items, places, strict=True))


def show_item(item: Item) -> Object:
    said, head = item.message, {"id": item.id, "status": "completed"}
    if said.reasoning_content is not None:
        content = [{"type": "reasoning_text", "text": said.reasoning_content}]
        return head | {"type": "reasoning", "summary": [], "content": content}
    for call in said.tool_calls or ():
        kind, body = ("custom_tool_call", "custom") if "custom" in call else ("function_call", "function")
        return _inner(call, body) | head | {"type": kind, "call_id": call.get("id")}
    parts = [_show_part(part, said.role) for part in parts_of(said.content)]
    if said.role == "tool":
        output = said.content if isinstance(said.content, str) else parts
        return head | {"type": "function_call_output", "call_id": said.tool_call_id, "output": output}
    return head | {"type": "message", "role": said.role, "content": parts}


def _show_part(part: Object, role: str) -> Object:
    match part.get("type"):
        case "text" if role == "assistant":
            return {"type": "output_text", "text": part.get("text"), "annotations": [], "logprobs": []}
        case "text":
            return {"type": "input_text", "text": part.get("text")}
        case "image_url":
            image = _inner(part, "image_url")
            return {"type": "input_image", "image_url": image.get("url"), "detail": image.get("detail", "auto")}
        case "file":
            return _inner(part, "file") | {"type": "input_file"}
    return part


def _inner(outer: Object, name: str) -> Object:
    """Chat keeps whatever its model's server accepted."""
    return inner if isinstance(inner := outer.get(name), dict) else {}


async def _page(
    limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None, order: Literal["asc", "desc"] = "desc"
) -> Page:
    return Page(limit, after, order == "desc")


ItemPage = Annotated[Page, Depends(_page)]


def list_items(items: list[Item], page: Page) -> Object:
    ordered = items[::-1] if page.newest_first else items
    start = position(ordered, page.after) + 1 if page.after else 0
    return listed(page, list(map(show_item, ordered[start : start + page.limit + 1])))


def position(items: list[Item], name: str) -> int:
    for index, item in enumerate(items):
        if item.id == name:
            return index
    raise NotFound(f"There is no item `{name[:100]}` here. List the items for their ids.", code="item_not_found")
