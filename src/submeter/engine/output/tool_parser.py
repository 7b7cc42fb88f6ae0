"""Parses tool calls out of a completion's text."""

import re
import secrets

from submeter.core.requests import Object
from submeter.engine.input.tool_formats import CALL_NAME_PREFIX, CALL_TYPE_PREFIX, MISTRAL_FORMAT, ToolCallFormat

_CALL_HEADER = re.compile(r'"name":\s*"([^"]+)",\s*"\w+":\s*(?=\{)')
_CALL_PREFIXES = {"".join(prefix.split()): prefix for prefix in (CALL_NAME_PREFIX, CALL_TYPE_PREFIX)}
_MAX_PREFIX_CHARACTERS = 200


class UnmarkedCallDetector:
    """Buffers the start of a completion until it is known whether it is a tool call in `LLAMA3_FORMAT`."""

    def __init__(self) -> None:
        self.is_decided = False
        self.call_prefix: str | None = None
        """If it is a call, the normalized text that showed it."""
        self.buffer = ""
        """The text so far, or with `call_prefix` the text after that."""

    def feed_text(self, text: str) -> None:
        self.buffer += text
        compact_text = "".join(self.buffer.split())
        for compact_prefix, prefix in _CALL_PREFIXES.items():
            if compact_text.startswith(compact_prefix):
                self.is_decided, self.call_prefix = True, prefix
                self.buffer = re.sub(rf"^(\s*\S){{{len(compact_prefix)}}}", "", self.buffer)
                return
        is_partial_match = any(compact_prefix.startswith(compact_text) for compact_prefix in _CALL_PREFIXES)
        self.is_decided = not is_partial_match or len(self.buffer) > _MAX_PREFIX_CHARACTERS


class ToolCallParser:
    """Converts text that follows the tool call grammar to the chat API's `tool_calls` deltas."""

    def __init__(self, call_format: ToolCallFormat) -> None:
        self._format, self._call_index, self._buffer = call_format, -1, ""
        self._brace_depth: int | None = None
        """None outside a call's arguments."""
        self._is_in_string = self._is_escaped = False

    def parse_text(self, text: str) -> list[Object]:
        deltas: list[Object] = []
        self._buffer += text
        while self._buffer:
            if self._brace_depth is not None:
                deltas.append({"index": self._call_index, "function": {"arguments": self._consume_arguments()}})
            elif header := _CALL_HEADER.search(self._buffer):
                self._call_index += 1
                self._brace_depth, self._buffer = 0, self._buffer[header.end() :]
                call_id, function = self._generate_call_id(), {"name": header[1], "arguments": ""}
                deltas.append({"index": self._call_index, "id": call_id, "type": "function", "function": function})
            else:
                break
        return deltas

    def _generate_call_id(self) -> str:
        """Mistral's templates accept only ids of nine characters."""
        return secrets.token_hex(5)[:9] if self._format is MISTRAL_FORMAT else f"call_{secrets.token_hex(12)}"

    def _consume_arguments(self) -> str:
        text, depth = self._buffer, self._brace_depth or 0
        for end, character in enumerate(text, 1):
            if self._is_in_string:
                self._is_in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
                continue
            self._is_in_string, depth = character == '"', depth + (character == "{") - (character == "}")
            if not depth:
                self._brace_depth, self._buffer = None, text[end:]
                return text[:end]
        self._brace_depth, self._buffer = depth, ""
        return text
