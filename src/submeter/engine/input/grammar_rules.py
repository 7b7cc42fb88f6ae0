"""Writes the Lark grammars for `response_format` and for tool calls."""

import json
import re

from submeter.core.errors import InvalidRequest
from submeter.core.requests import Object
from submeter.core.tools import Offer
from submeter.engine.input.tool_formats import CALL_NAME_PREFIX, LLAMA3_FORMAT, ToolCallFormat

_WHITESPACE = r" /[ \n]{1,8}/? "


def build_response_grammar(schema: Object) -> str:
    return f"start: /\\n{{0,2}}/ body\nbody: {_build_json_rule(schema)}"


def build_tool_call_grammar(offer: Offer, call_format: ToolCallFormat) -> str:
    """Returns the grammar of what follows `start_marker`.

    A schema keyword that cannot be enforced is ignored, except in a `strict` function.
    """
    calls = [_build_call_rule(function["name"], index, call_format) for index, function in enumerate(offer.functions)]
    repetition = f"({json.dumps(call_format.separator)} call)*" if offer.parallel and call_format.separator else ""
    prefix, suffix = (json.dumps(text) if text else "" for text in (call_format.prefix, call_format.suffix))
    whitespace = _WHITESPACE if call_format is LLAMA3_FORMAT else '" "?'
    rules = [f"start: {whitespace} {prefix} call {repetition} {suffix}", f"call: {' | '.join(calls)}"]
    for index, function in enumerate(offer.functions):
        schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
        if isinstance(schema.get("properties"), dict) and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            declares_required = isinstance(schema.get("required", []), list) and all(
                str(name) in schema["properties"] for name in schema.get("required", [])
            )
            schema.setdefault("additionalProperties", not declares_required)
        rules.append(f"arguments_{index}: {_build_json_rule(schema, lenient=not function.get('strict'))}")
    return "\n".join(rules)


def _build_call_rule(name: str, index: int, call_format: ToolCallFormat) -> str:
    if call_format is not LLAMA3_FORMAT:
        return json.dumps(f'{CALL_NAME_PREFIX} "{name}", "{call_format.arguments_key}": ') + f' arguments_{index} "}}"'

    def join_literals(*literals: str) -> str:
        return _WHITESPACE.join(map(json.dumps, literals))

    # Llama 3 varies the white space between the members, and may begin with a `type` member.
    type_member = "(" + join_literals('"type":', '"function",') + _WHITESPACE + ")?"
    members = join_literals('"name":', f'"{name}",', f'"{call_format.arguments_key}":')
    return _WHITESPACE.join(['"{"', f"{type_member} {members}", f"arguments_{index}", '"}"'])


def _build_json_rule(schema: Object, *, lenient: bool = False) -> str:
    """The JSON is on one line, since a model that is allowed any white space may write nothing else."""
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    text = json.dumps(schema | {"x-guidance": layout | {"lenient": lenient, "coerce_one_of": lenient}})
    if re.search(r'"(const": |enum": \[[^\]"]*)-?\d{16}', text):
        raise InvalidRequest("A `const` or `enum` of over 15 digits cannot be written exactly. Make it a string.")
    return f"%json {text}"
