"""What `POST /v1/messages` takes, and the chat request that it means."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from submeter.api.parts import calling, function, given, read_tagged, refuse_any, unsupported
from submeter.core.errors import InvalidRequest
from submeter.core.items import content_of, fold, itemize, parts_of
from submeter.core.requests import ChatRequest, Count, Fraction, Message, Object, Stop


class _Text(Struct):
    """Unknown fields of a block are ignored: clients send whole replies back, and mark blocks with `cache_control`."""

    text: str


class _Encoded(Struct, tag="base64"):
    media_type: str
    data: str


class _Linked(Struct, tag="url"):
    url: str


class _Image(Struct):
    source: _Encoded | _Linked


class _Thought(Struct):
    thinking: str


class _Use(Struct):
    id: str
    name: str
    input: Object


class _Result(Struct):
    tool_use_id: str
    content: str | list[Object] | None = None
    is_error: bool | None = None


_Block = _Text | _Image | _Thought | _Use | _Result
_BLOCKS: dict[str, dict[str, type[_Block]]] = {
    "system": {"text": _Text},
    "tool": {"text": _Text, "image": _Image},
    "user": {"text": _Text, "image": _Image, "tool_result": _Result},
    "assistant": {"text": _Text, "thinking": _Thought, "tool_use": _Use},
}


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Object]


class _Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _Tool(_Strict):
    name: str
    input_schema: Object
    description: str | None = None
    strict: bool | None = None
    type: str | None = None
    cache_control: Any = None
    eager_input_streaming: bool | None = None
    defer_loading: Literal[False] | None = None


class _Choice(_Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(_Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class _Format(_Strict):
    type: Literal["json_schema"]
    schema: Object


class _Output(_Strict):
    format: _Format | None = None
    effort: str | None = None


class _Metadata(_Strict):
    user_id: str | None = None


class Prompt(_Strict, kw_only=True):
    """What `count_tokens` takes."""

    model: str
    messages: Annotated[list[_Turn], Meta(min_length=1, max_length=20_000)]
    system: str | list[Object] | None = None
    tools: list[Object] | None = None
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    cache_control: Any = None

    # These are refused unless they ask for nothing.
    container: Any = None
    context_management: Any = None
    inference_geo: Any = None
    mcp_servers: Any = None

    @property
    def shows_thinking(self) -> bool:
        """A client that did not ask for it expects the text in the first block."""
        return bool(self.thinking and self.thinking.type != "disabled" and self.thinking.display != "omitted")

    def chat(self, **sampling: Any) -> ChatRequest:
        names = ("container", "context_management", "inference_geo", "mcp_servers")
        refuse_any({name: getattr(self, name) for name in names})
        said = list(_messages("system", self.system, "system")) if self.system else []
        for index, turn in enumerate(self.messages):
            said += _messages(turn.role, turn.content, f"messages[{index}].content")
        output, thinking = self.output_config or _Output(), self.thinking
        schema = output.format and {"name": "output", "schema": output.format.schema, "strict": True}
        return ChatRequest(
            model=self.model,
            messages=fold(itemize(said)),
            response_format={"type": "json_schema", "json_schema": schema} if schema else None,
            reasoning_effort=output.effort or _effort(thinking),
            chat_template_kwargs={"enable_thinking": thinking.type != "disabled"} if thinking else None,
            **self._tools(),
            **sampling,
        )

    def _tools(self) -> Object:
        listed = enumerate(self.tools or ())
        tools = [read_tagged(tool, {"custom": _Tool}, f"tools[{at}]", "custom") for at, tool in listed]
        choice = self.tool_choice
        forced = choice and choice.type in ("any", "tool")
        if choice and forced and not any(choice.type == "any" or tool.name == choice.name for tool in tools):
            raise InvalidRequest("`tool_choice` asks for a tool that `tools` lacks. Add it.", param="tool_choice")
        if not tools:
            return {}
        described = [
            function(name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict)
            for tool in tools
        ]
        chosen = choice and {"any": "required", "tool": function(name=choice.name)}.get(choice.type, choice.type)
        parallel = False if choice and choice.disable_parallel_tool_use else None
        return given(tools=described, tool_choice=chosen, parallel_tool_calls=parallel)


class MessageRequest(Prompt, kw_only=True):
    max_tokens: Count
    stream: bool | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=16)] | None = None
    temperature: Fraction | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    metadata: _Metadata | None = None
    service_tier: str | None = None

    def generation(self) -> ChatRequest:
        if self.messages[-1].role == "assistant":
            raise unsupported(
                "messages", "The last is the assistant's, which cannot be continued. End with the user's."
            )
        return self.chat(
            **{name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p", "top_k")},
            stop=self.stop_sequences or None,
            user=self.metadata.user_id if self.metadata else None,
        )


def _effort(thinking: _Thinking | None) -> str | None:
    """Chat has no budget for reasoning, only an effort."""
    if not (thinking and thinking.budget_tokens):
        return None
    return "low" if thinking.budget_tokens < 4096 else "medium" if thinking.budget_tokens < 16_384 else "high"


def _messages(role: Any, content: str | list[Object], where: str) -> Iterator[Message]:
    blocks = enumerate(_blocks(role, content or "", where))
    for plain, run in groupby(blocks, key=lambda each: isinstance(each[1], _Text | _Image)):
        if plain:
            yield Message(role, content_of([_part(block) for _, block in run]))
        else:
            yield from (_message(block, f"{where}[{index}].content") for index, block in run)


def _blocks(role: str, content: str | list[Object] | None, where: str) -> list[_Block]:
    return [read_tagged(block, _BLOCKS[role], f"{where}[{at}]") for at, block in enumerate(parts_of(content))]


def _message(block: _Block, where: str) -> Message:
    if isinstance(block, _Thought):
        return Message("assistant", reasoning_content=block.thinking)
    if isinstance(block, _Use):
        return calling(block.id, block.name, msgspec.json.format(msgspec.json.encode(block.input), indent=0).decode())
    assert isinstance(block, _Result)
    content = content_of(list(map(_part, _blocks("tool", block.content, where))))
    if block.is_error:  # Chat has no such flag.
        content = f"Error: {content}" if isinstance(content, str) else [*parts_of("Error: "), *content]
    return Message("tool", content, tool_call_id=block.tool_use_id)


def _part(block: _Block) -> Object:
    if isinstance(block, _Text):
        return {"type": "text", "text": block.text}
    assert isinstance(block, _Image)
    source = block.source
    url = source.url if isinstance(source, _Linked) else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}
