"""Which tools a request lets the model call."""

import re
from dataclasses import dataclass

from submeter.core.errors import InvalidRequest
from submeter.core.requests import ChatRequest, Object

MAX_TOOLS = 128


@dataclass(frozen=True)
class Offer:
    """The tools that a request lets the model call."""

    functions: list[Object]
    required: bool
    parallel: bool

    @classmethod
    def of(cls, request: ChatRequest) -> "Offer | None":
        choice, functions = request.tool_choice or "auto", _functions(request.tools or [], "tools")
        if choice == "none" or (choice == "auto" and not functions):
            return None
        parallel = request.parallel_tool_calls is not False
        if isinstance(choice, dict):
            some = choice.get("allowed_tools")
            some = some if isinstance(some, dict) else {"mode": "required", "tools": [choice]}
            names = {function["name"] for function in _functions(some.get("tools"), "tool_choice")}
            functions = [function for function in functions if function["name"] in names]
            choice, parallel = str(some.get("mode")), parallel and "allowed_tools" in choice
        if choice not in ("auto", "required") or not functions:
            message = "`tool_choice` must be none, auto, required, or a function that is among `tools`."
            raise InvalidRequest(message, param="tool_choice")
        return cls(functions, choice == "required", parallel)


def _functions(tools: object, param: str) -> list[Object]:
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"Give a list of at most {MAX_TOOLS} tools.", param=param)
    functions = [tool.get("function") if isinstance(tool, dict) else None for tool in tools]
    for function in functions:
        named = isinstance(function, dict) and isinstance(function.get("name"), str)
        if not (function and named and re.fullmatch(r"[\w.-]{1,128}", function["name"], re.ASCII)):
            raise InvalidRequest(
                "Each tool needs a `function` whose `name` has only letters, digits and _.-", param=param
            )
        if not isinstance(function.get("parameters") or {}, dict):
            raise InvalidRequest(f"The `parameters` of `{function['name']}` must be a JSON schema.", param=param)
    return list(filter(None, functions))
