"""What `POST /v1/responses` takes, and the chat request that it means."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from submeter.api.items import read_items
from submeter.api.parts import function, given, read_tagged, refuse_any, unsupported
from submeter.core.errors import InvalidRequest
from submeter.core.items import Item, itemize
from submeter.core.requests import Alternatives, ChatRequest, Count, Fraction, Message, Object

_Labels = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class _Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _Tool(_Strict, tag="function"):
    name: str
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    output_schema: None = None


class _Named(_Strict, tag="function"):
    name: str


class _Allowed(_Strict, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Plain(_Strict, tag="text"):
    pass


class _Json(_Strict, tag="json_object"):
    pass


class _Schema(_Strict, tag="json_schema", omit_defaults=True):
    name: str
    schema: Object
    description: str | None = None
    strict: bool | None = None


class Text(_Strict, omit_defaults=True):
    format: _Plain | _Json | _Schema | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(_Strict, omit_defaults=True):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class _Conversation(_Strict):
    id: str


class ResponseRequest(_Strict):
    model: str
    input: str | Annotated[list[Object], Meta(max_length=20_000)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | _Conversation | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_logprobs: Alternatives | None = None
    include: list[str] | None = None
    tools: list[Object] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: _Reasoning | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: _Labels | None = None

    # These cannot change the answer. `max_tool_calls` counts only hosted tools.
    max_tool_calls: int | None = None
    service_tier: str | None = None
    stream_options: Object | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object | None = None

    # These are refused unless they ask for nothing.
    background: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    prompt: Any = None
    moderation: Any = None
    context_management: Any = None

    @property
    def conversation_id(self) -> str | None:
        return self.conversation.id if isinstance(self.conversation, _Conversation) else self.conversation

    def check(self) -> None:
        refuse_any({name: getattr(self, name) for name in ("background", "prompt", "moderation", "context_management")})
        refuse_any({"prompt_cache_options.prewarm": (self.prompt_cache_options or {}).get("prewarm")})
        if self.truncation == "auto":
            raise unsupported("truncation", "Nothing is ever cut from a prompt. Send `disabled`.")
        if self.conversation is not None and self.previous_response_id is not None:
            message = "`conversation` and `previous_response_id` each name a history. Send one."
            raise InvalidRequest(message, param="previous_response_id")

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return itemize([Message("user", self.input)])
        return read_items(self.input or [], "input")

    def chat(self, history: list[Message]) -> ChatRequest:
        """Instructions are for this turn alone, so they are no part of the history."""
        messages = [Message("system", self.instructions), *history] if self.instructions else history
        if not messages:
            raise InvalidRequest("There is nothing to answer. Send `input`.", param="input")
        scored = bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())
        return ChatRequest(
            model=self.model,
            messages=messages,
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            logprobs=scored or None,
            top_logprobs=self.top_logprobs or None,
            response_format=self._format(),
            verbosity=self.text.verbosity if self.text else None,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            user=self.user,
            safety_identifier=self.safety_identifier,
            **self._tools(),
        )

    def _format(self) -> Object | None:
        match self.text and self.text.format:
            case _Schema(name=name, schema=schema, description=description, strict=strict):
                described = given(name=name, description=description, schema=schema, strict=strict)
                return {"type": "json_schema", "json_schema": described}
            case _Json():
                return {"type": "json_object"}
        return None

    def _tools(self) -> Object:
        tools = [read_tagged(tool, {"function": _Tool}, f"tools[{at}]") for at, tool in enumerate(self.tools or ())]
        choice: str | Object | None = self.tool_choice
        if isinstance(choice, dict):
            kinds: dict[str, type[_Named | _Allowed]] = {"function": _Named, "allowed_tools": _Allowed}
            chosen = read_tagged(choice, kinds, "tool_choice")
            names = {tool.name for tool in chosen.tools} if isinstance(chosen, _Allowed) else {chosen.name}
            if not names <= {tool.name for tool in tools}:
                raise InvalidRequest("`tool_choice` names a tool that `tools` lacks. Add it.", param="tool_choice")
            if isinstance(chosen, _Allowed):
                tools, choice = [tool for tool in tools if tool.name in names], chosen.mode
            else:
                choice = function(name=chosen.name)
        if not tools:
            if choice == "required":
                raise InvalidRequest("`tool_choice` requires a call, and there is no tool. Add one.", param="tools")
            return {}
        described = [
            function(name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict)
            for tool in tools
        ]
        return {"tools": described, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
