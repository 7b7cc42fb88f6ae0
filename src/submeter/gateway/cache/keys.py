"""What a cached reply is filed under."""

from hashlib import sha256

import msgspec
from msgspec.structs import replace

from submeter.core.requests import ChatRequest, Request


def key_of(context: object, request: Request) -> bytes:
    """Covers every field but those that say how the reply is delivered, so a new field is covered unasked."""
    return sha256(msgspec.json.encode((context, replace(request, stream=None, stream_options=None)))).digest()


def split_question(request: Request) -> tuple[str, Request] | None:
    """The user's last message, if it ends the request and is one text, and the request without that text."""
    if not isinstance(request, ChatRequest) or (last := request.messages[-1]).role != "user":
        return None
    text: object = last.content
    if isinstance(last.content, list) and len(last.content) == 1 and last.content[0].get("type") == "text":
        text = last.content[0].get("text")
    if not (text and isinstance(text, str)):
        return None
    return text, replace(request, messages=[*request.messages[:-1], replace(last, content=None)])


def instructions(request: Request) -> str:
    """All that was said to the model, and the form that its answer is to take."""
    assert isinstance(request, ChatRequest)
    said = [message.content for message in request.messages if message.role not in ("assistant", "tool")]
    texts = [
        each if isinstance(each, str) else " ".join(str(part.get("text", "")) for part in each) for each in said if each
    ]
    return " ".join([*texts, str(request.response_format or "").replace("_", " ")])
