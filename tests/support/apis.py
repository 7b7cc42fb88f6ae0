"""One question, asked through any of the APIs, with the answer in one form."""

import asyncio
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

from tests.support.batches import results, submit

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "prompt": "/v1/prompt",
}
LIVE = [f"{api}{how}" for api in PATHS for how in ("", " stream")]
EVERY = [*LIVE, "chat batch", "completions batch", "prompt batch"]
EMBEDDING = ["embeddings", "embeddings batch"]


def among(ways, *apis):
    return [way for way in ways if way.split()[0] in apis]


@dataclass
class Outcome:
    status: int
    """That of a batch's line. A stream that has begun has 200, whatever follows."""
    raw: str
    text: str = ""
    error: str | None = None
    calls: list = field(default_factory=list)
    """Each one's arguments."""


def request_for(way, said="Hello", tokens=10, stop=None, model=None, **more):
    """The path and the body. `said` is a text, or a history in that API's own words."""
    api, _, how = way.partition(" ")
    if api == "embeddings":
        return "/v1/embeddings", {"model": model or "embed", "input": said} | more
    model = model or "chat"
    turns = [{"role": "user", "content": said}] if isinstance(said, str) else said
    options = {"max_tokens": tokens, "temperature": 0} | ({"stop": stop} if stop else {})
    listed = ", ".join(f"{name} = {value!r}" for name, value in options.items())
    bodies = {
        "chat": {"messages": turns, **options},
        "completions": {"prompt": said, **options},
        "responses": {"input": said, "max_output_tokens": tokens, "temperature": 0},
        "messages": {"messages": turns, "max_tokens": tokens, "temperature": 0, "stop_sequences": stop and [stop]},
    }
    query = {"query": f"PROMPT '{said}' OPTIONS ({listed}) USING {model}", "background": how == "batch"}
    body = query if api == "prompt" else {"model": model, **bodies[api]}
    return PATHS[api], body | {"stream": how == "stream"} | more


async def ask(user, way, *given, **fields):
    path, body = request_for(way, *given, **fields)
    if way in ("chat batch", "completions batch", "embeddings batch"):
        line = {"custom_id": "1", "method": "POST", "url": path, "body": body}
        good, bad = await results(user, await submit(user, [json.dumps(line)], path))
        (answer,) = (each["response"] for each in good + bad)
        return _read(answer["status_code"], json.dumps(answer["body"]), [answer["body"]])
    answer = await user.call("POST", path, body)
    if answer.status == 202:
        good, bad = await results(user, SimpleNamespace(**answer["batch"]))
        return _read(200, json.dumps(good + bad), good + bad)
    return _read(answer.status, answer.text, answer.events or [json.loads(answer.text)])


async def each_of(ways, try_one):
    """Tries them all at once, for what is too slow to set up for each. The results are by way."""
    return dict(zip(ways, await asyncio.gather(*map(try_one, ways)), strict=True))


def _read(status, raw, parts):
    outcome, calls = Outcome(status, raw), {}
    while parts:
        match part := parts.pop(0):
            case {"error": {"message": message} | str(message)}:
                outcome.error = message
            case {"type": "error"}:
                outcome.error = part["message"]
            case {"type": "response.failed"}:
                outcome.error = part["response"]["error"]["message"]
            case {"type": "response.output_text.delta", "delta": text} | {"response": str(text)}:
                outcome.text += text
            case {"type": "response.function_call_arguments.delta", "output_index": at, "delta": text}:
                calls[at] = calls.get(at, "") + text
            case {"delta": {"partial_json": text}, "index": at} | {"function": {"arguments": text}, "index": at}:
                calls[at] = calls.get(at, "") + text
            case {"type": "function_call", "arguments": text} | {"function": {"arguments": text}}:
                calls[len(calls)] = text
            case {"type": "tool_use", "input": arguments}:
                calls[len(calls)] = json.dumps(arguments)
            case {"type": "text" | "output_text" | "text_delta", "text": text} | {"finish_reason": _, "text": text}:
                outcome.text += text
            case {"data": [{"embedding": vector}]}:
                outcome.text += str(vector)
            case {"rows": inner} | {"choices": inner} | {"output": inner} | {"type": "message", "content": inner}:
                parts[:0] = inner
            case {"type": "content_block_delta", "delta": inner}:
                parts.insert(0, inner)
            case {"finish_reason": _, "message": said} | {"finish_reason": _, "delta": said}:
                outcome.text += said.get("content") or ""
                parts[:0] = said.get("tool_calls") or []
    outcome.calls = list(map(json.loads, calls.values()))
    return outcome
