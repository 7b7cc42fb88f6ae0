"""The syntax in which each model family writes tool calls."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCallFormat:
    """A completion's tool calls are `start_marker`, `prefix`, the calls joined by `separator`, and `suffix`."""

    start_marker: str
    prefix: str
    separator: str | None
    """None if a completion has one call at most."""
    suffix: str
    arguments_key: str = "arguments"


HERMES_FORMAT = ToolCallFormat("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
"""Also Qwen's, and the one that the prompt describes when a model's chat template does not support tools."""
MISTRAL_FORMAT = ToolCallFormat("[TOOL_CALLS]", "[", ", ", "]")
LLAMA3_FORMAT = ToolCallFormat("", "", None, "", "parameters")
"""A JSON object with no marker, either at the start of the completion or after `PYTHON_TAG`."""

PYTHON_TAG = "<|python_tag|>"
CALL_NAME_PREFIX = '{"name":'
CALL_TYPE_PREFIX = '{"type": "function"'


def _has_unsupported_call_syntax(template: str) -> bool:
    return "<function=" in template or "[ARGS]" in template


def detect_tool_call_format(template: str) -> ToolCallFormat | None:
    """Returns None if the chat template does not use `tools`, or writes calls in another syntax."""
    if not re.search(r"\btools\b", template) or _has_unsupported_call_syntax(template):
        return None
    formats = {"<tool_call>": HERMES_FORMAT, "[TOOL_CALLS]": MISTRAL_FORMAT, '"parameters"': LLAMA3_FORMAT}
    return next((call_format for signature, call_format in formats.items() if signature in template), None)
