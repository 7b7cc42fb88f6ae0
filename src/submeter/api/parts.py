"""What translations into a chat request share."""

from collections.abc import Mapping

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.core.requests import Message, Object, parse


def read[Read](value: object, kind: type[Read], where: str) -> Read:
    """`where` is the value's place in the request."""
    try:
        return parse(msgspec.json.encode(value), kind)
    except InvalidRequest as error:
        param = f"{where}.{error.param}" if error.param else where
        raise InvalidRequest(f"In `{where}`: {error.message}", param=param) from None
    except (UnicodeEncodeError, RecursionError) as error:
        raise InvalidRequest(f"`{where}` is not valid JSON: {error}.", param=where) from None


def read_tagged[Read](value: Object, kinds: Mapping[str, type[Read]], where: str, default: str | None = None) -> Read:
    tag = str(value.get("type") or default)
    if tag not in kinds:
        raise unsupported(where, f"Its `type` is `{tag[:100]}`. Use one of these: {', '.join(kinds)}.")
    return read(value, kinds[tag], where)


def unsupported(param: str, advice: str = "Remove it.") -> InvalidRequest:
    return InvalidRequest(
        f"Submeter does not support this `{param}`. {advice}", code="unsupported_parameter", param=param
    )


def refuse_any(asked: Mapping[str, object]) -> None:
    for param, value in asked.items():
        if value:
            raise unsupported(param)


def given(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}


def function(**fields: object) -> Object:
    """Chat's form of a tool, and of the choice of one."""
    return {"type": "function", "function": given(**fields)}


def calling(call_id: str, name: str, arguments: str) -> Message:
    return Message("assistant", tool_calls=[{"id": call_id, **function(name=name, arguments=arguments)}])
