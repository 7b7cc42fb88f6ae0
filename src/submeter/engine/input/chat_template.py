"""A model's chat template, rendered in a sandbox."""

import contextlib
import json
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import msgspec

from submeter.core.errors import InvalidRequest
from submeter.core.nesting import check_nesting
from submeter.core.requests import Message, Object
from submeter.engine.errors import UnsupportedModel
from submeter.engine.input.tool_formats import HERMES_FORMAT, detect_tool_call_format

_TOOL_INSTRUCTIONS = """You can call these functions:
{}

To call one, write <tool_call>, then its "name" and "arguments" as JSON, then </tool_call>."""


def read_template_sources(directory: Path, tokenizer_config: Object) -> dict[str, str]:
    """Returns the `default` and `tool_use` templates that exist. As in transformers, files override the config."""
    paths = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    if (default_path := directory / "chat_template.jinja").exists():
        paths.setdefault("default", default_path)
    sources = {name: path.read_text("utf-8") for name, path in paths.items()} or tokenizer_config.get("chat_template")
    if isinstance(sources, list):
        sources = {entry["name"]: entry["template"] for entry in sources}
    elif not isinstance(sources, dict):
        sources = {"default": sources}
    return {name: str(sources[name]) for name in ("default", "tool_use") if sources.get(name)}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's tokens for training. It renders as its body, in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute.)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line_number = next(parser.stream).lineno
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number
        )


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str], escape: Callable[[str], str]) -> None:
        """`special_tokens` has `bos_token` and the like. `escape` keeps a string from encoding to control tokens."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {name: token for name, token in special_tokens.items() if token} | {
            "raise_exception": _reject_messages,
            "strftime_now": lambda pattern: datetime.now(UTC).strftime(pattern),
        }
        self._reserved_names = {*environment.globals, *special_tokens, "messages", "tools", "add_generation_prompt"}
        self._sources, self._escape = sources, escape
        self._templates: dict[str, jinja2.Template] = {}
        if "default" in sources:
            try:
                self._templates["default"] = environment.from_string(sources["default"])
            except jinja2.TemplateError as error:
                raise UnsupportedModel(f"this model's chat template ({error})") from None
        if detect_tool_call_format(sources.get("tool_use", "")):
            with contextlib.suppress(jinja2.TemplateError):
                self._templates["tool_use"] = environment.from_string(sources["tool_use"])
        self._tool_template_name = "tool_use" if "tool_use" in self._templates else "default"
        detected_format = detect_tool_call_format(sources.get(self._tool_template_name, ""))
        self._supports_tools = detected_format is not None
        self.tool_call_format = detected_format or HERMES_FORMAT

    def render(self, messages: list[Message], options: Object, tools: list[Object] | None = None) -> str:
        if (name := self._tool_template_name if tools else "default") not in self._templates:
            raise InvalidRequest("This model has no chat template. Call /v1/completions.", param="messages")
        if reserved := self._reserved_names & options.keys():
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{min(reserved)}`.", param="chat_template_kwargs")
        try:
            conversation, tool_definitions = list(map(_convert_message, messages)), None
            if tools and not self._supports_tools:
                conversation = _add_tool_instructions(_inline_tool_messages(conversation), tools)
            else:
                tool_definitions = [{"type": "function", "function": function} for function in tools or ()] or None
                if "tool_calls" not in self._sources[name]:
                    conversation = _inline_tool_messages(conversation)
            variables = {"documents": None, **options, "messages": conversation, "tools": tool_definitions}
            return self._templates[name].render(self._escape_strings(variables), add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            _reject_messages(str(error))

    def _escape_strings(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape_strings, value))
        return self._escape(value) if isinstance(value, str) else value


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter of transformers. Jinja's own escapes HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _convert_message(message: Message) -> Object:
    converted: Object = msgspec.to_builtins(message)
    converted["role"] = "system" if message.role == "developer" else message.role
    converted["content"] = _extract_text(message)
    if calls := [call | {"function": _convert_function(call)} for call in converted.pop("tool_calls", ())]:
        converted["tool_calls"] = calls
    return converted


def _inline_tool_messages(conversation: list[Object]) -> list[Object]:
    """Rewrites tool calls and their results as plain text, for a template that would drop them."""
    for message in conversation:
        if calls := [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]:
            body = str(HERMES_FORMAT.separator).join(calls)
            message["content"] += f"{HERMES_FORMAT.start_marker}{HERMES_FORMAT.prefix}{body}{HERMES_FORMAT.suffix}"
    inlined: list[Object] = []
    for role, messages in groupby(conversation, key=lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in messages)
            inlined.append({"role": "user", "content": "\n".join(results)})
        else:
            inlined += messages
    return inlined


def _add_tool_instructions(conversation: list[Object], tools: list[Object]) -> list[Object]:
    system_texts = [conversation[0]["content"]] if conversation[0]["role"] == "system" else []
    instructions = _TOOL_INSTRUCTIONS.format("\n".join(json.dumps(function, ensure_ascii=False) for function in tools))
    system_message = {"role": "system", "content": "\n\n".join([*system_texts, instructions])}
    return [system_message, *conversation[len(system_texts) :]]


def _extract_text(message: Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    for part in message.content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise InvalidRequest(f"This model reads only text, not `{part.get('type')}` parts.", param="messages")
    return "\n".join(part["text"] for part in message.content)


def _convert_function(call: Object) -> Object:
    """Clients send arguments as a JSON string. Templates expect the object, and would encode a string twice."""
    function = call.get("function")
    if not isinstance(function, dict) or "name" not in function:
        raise InvalidRequest("Each of `tool_calls` needs a `function` with a `name`.", param="messages")
    arguments: Any = function.get("arguments") or {}
    if isinstance(arguments, str):
        check_nesting(arguments.encode())
    with contextlib.suppress(msgspec.DecodeError, TypeError):
        arguments = msgspec.json.decode(arguments)
    return {"name": function["name"], "arguments": arguments}


def _reject_messages(reason: str) -> NoReturn:
    raise InvalidRequest(f"The model's chat template refused these messages: {reason}", param="messages")
