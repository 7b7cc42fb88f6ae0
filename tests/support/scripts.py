"""What the scripted upstream says to clients that use tools and reasoning."""

from aiohttp import web

from tests.support.upstream import DROP, delta, says, usage

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(index, arguments, name=None):
    opening = {"id": f"call_{index}", "type": "function"} if name else {}
    function = ({"name": name} if name else {}) | {"arguments": arguments}
    return delta(tool_calls=[{"index": index, **opening, "function": function}])


def ends(*events, finish="stop"):
    return lambda _: [*events, delta(finish=finish), usage(7, len(events)), "[DONE]"]


def breaks_off(_):
    return [delta("Half"), DROP]


thinks_and_calls = ends(
    *(delta(reasoning_content=text) for text in ("Two ", "cities.")),
    *map(delta, ("Let me ", "look.")),
    call(0, "", "weather"),
    call(0, '{"city": '),
    call(0, '"Oslo"}'),
    call(1, '{"city": "Rome"}', "weather"),
    finish="tool_calls",
)


def forecaster(body):
    """Asks for the weather in two cities, and then repeats what it was told."""
    told = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    return (says(", ".join(told)) if told else thinks_and_calls)(body)


def lengths(body):
    """Embeds each text as its length and 1."""
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    data = [{"index": index, "embedding": [float(len(text)), 1.0]} for index, text in enumerate(texts)]
    return web.json_response({"data": data, "usage": {"prompt_tokens": len(texts)}})
