"""Refuses a prompt that holds a keyword anywhere in its text."""

import asyncio
from collections.abc import Iterator

from submeter.core.errors import InvalidRequest
from submeter.core.requests import ChatRequest, EmbeddingRequest, Request
from submeter.gateway.keywords.matching import Keywords, Sieve
from submeter.gateway.pool import Pool

_SLICE = 2**16
_MEDIA = ("image_url", "input_audio", "file")
_TYPES = ("text", "function", "custom", "json_schema", "json_object", "object", "array", "string", "number")
_APART = " , "
"""No keyword holds a comma, so none runs across this."""
_API_WORDS = {"id", "text", "function", "name", "arguments", "description", "parameters", "properties", "required"}
"""Keys that are the API's own. Any other, such as a parameter's name, is the caller's text."""


class KeywordViolation(InvalidRequest):
    type = "keywords_filter_violation_error"

    def __init__(self) -> None:
        super().__init__("The prompt holds a word that this endpoint blocks. Reword it.", code=self.type)


async def screen_prompt(keywords: Keywords, request: Request | EmbeddingRequest, pool: Pool) -> None:
    if isinstance(request, ChatRequest):
        texts = [" ".join(_chat_texts(request))]
    elif isinstance(request, EmbeddingRequest):
        texts = request.texts
    else:
        texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
        texts += [request.suffix or "", *(await pool.detokenize(request) if len(texts) < len(request.prompts) else ())]
    text = _APART.join(texts)
    if keywords.search(text)[1] if len(text) <= _SLICE else await _holds(keywords, text):
        raise KeywordViolation


async def _holds(keywords: Keywords, text: str) -> bool:
    """A slice at a time, so the search keeps no thread to itself, and ends when the caller leaves."""
    sieve, passed = Sieve(keywords), 0
    for end in range(_SLICE, len(text) + _SLICE, _SLICE):
        passed += len(await asyncio.to_thread(sieve.push, text[end - _SLICE : end], final=end >= len(text)))
        if sieve.blocked:
            return True
        if end - passed > 2 * _SLICE:  # What is held back is searched again with every slice.
            raise InvalidRequest(f"The prompt has over {_SLICE:,} spaces or backslashes in a row. Remove them.")
    return False


def _chat_texts(request: ChatRequest) -> Iterator[str]:
    values: list[object] = [request.tools, request.tool_choice, request.response_format, request.chat_template_kwargs]
    for message in reversed(request.messages):
        content = message.content
        if isinstance(content, list):  # The encoded bytes of a picture, a sound or a file are no text.
            content = [part for part in content if part.get("type") not in _MEDIA]
        values += (_APART, message.tool_calls, content, message.reasoning_content, message.name)
    values = list(filter(None, values))
    while values:
        value = values.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            values += reversed(value)
        elif isinstance(value, dict):
            for key, inner in reversed(value.items()):
                if key != "type" or inner not in _TYPES:
                    values += [inner] if key in _API_WORDS else [inner, key]
