"""Replies in OpenAI's format: written for clients and by workers, and read from replicas."""

import logging
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from submeter.core.errors import InvalidRequest, ReplicaFailed
from submeter.core.replies import Chunk, Piece, Tokens, Usage
from submeter.core.requests import Object

DONE = b"data: [DONE]\n\n"
GENERATION_FAILED = "generation_failed"
"""The code of a worker's error that is the request's own fault, and is meant for its caller."""

log = logging.getLogger(__name__)


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def usage_body(usage: Usage) -> Object:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.reused_tokens},
    }


class Writer:
    """Writes one reply, whole or chunk by chunk."""

    def __init__(self, request_id: str, model: str, created: float, *, chat: bool) -> None:
        self._head = {"id": f"{'chatcmpl' if chat else 'cmpl'}-{request_id}", "created": int(created), "model": model}
        self._chat = chat
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def whole(self, reply: Chunk) -> Object:
        if self._chat:
            return self._body("chat.completion", list(map(self._message, reply.pieces)), reply.usage)
        return self.chunk(reply)

    def chunk(self, chunk: Chunk) -> Object:
        if self._chat:
            return self._body("chat.completion.chunk", list(map(self._delta, chunk.pieces)), chunk.usage)
        return self._body("text_completion", list(map(self._text, chunk.pieces)), chunk.usage)

    def _body(self, kind: str, choices: list[Object], usage: Usage | None) -> Object:
        body = {**self._head, "object": kind, "choices": choices}
        if usage:
            body["usage"] = usage_body(usage)
        return body

    def _message(self, piece: Piece) -> Object:
        content = piece.text or (None if piece.tool_calls or piece.refusal else "")
        message = {"role": "assistant", "content": content, "refusal": None, **_extras(piece)}
        if piece.tool_calls:
            message["tool_calls"] = [{k: v for k, v in call.items() if k != "index"} for call in piece.tool_calls]
        return _chat_choice(piece, "message", message)

    def _delta(self, piece: Piece) -> Object:
        delta = _extras(piece)
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            delta |= {"role": "assistant", "content": piece.text}
        elif piece.text:
            delta["content"] = piece.text
        return _chat_choice(piece, "delta", delta)

    def _text(self, piece: Piece) -> Object:
        choice: Object = {"index": piece.index, "text": piece.text, "logprobs": None}
        if piece.logprobs is not None:
            offsets = []
            for entry in piece.logprobs:
                offsets.append(self._offsets[piece.index])
                self._offsets[piece.index] += len(entry["token"])
            choice["logprobs"] = {
                "tokens": [entry["token"] for entry in piece.logprobs],
                "token_logprobs": [entry["logprob"] for entry in piece.logprobs],
                "top_logprobs": [
                    {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
                    for entry in piece.logprobs
                ],
                "text_offset": offsets,
            }
        return choice | {"finish_reason": piece.finish_reason}


def _extras(piece: Piece) -> Object:
    extras = {"reasoning_content": piece.reasoning, "refusal": piece.refusal, "tool_calls": piece.tool_calls}
    return {name: value for name, value in extras.items() if value}


def _chat_choice(piece: Piece, name: str, part: Object) -> Object:
    logprobs = None if piece.logprobs is None else {"content": piece.logprobs, "refusal": None}
    choice = {"index": piece.index, name: part, "logprobs": logprobs, "finish_reason": piece.finish_reason}
    return choice | {"stop_reason": piece.stop} if piece.stop else choice


class _Details(Struct):
    cached_tokens: Tokens | None = None


class _Usage(Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: _Details | None = None


class _Part(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Object] | None = None


class _Logprobs(Struct):
    content: list[Object] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Struct):
    index: int = 0
    delta: _Part | None = None
    message: _Part | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None


class _Answer(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def read_chunk(data: bytes) -> Chunk:
    """Reads a streamed chunk or a whole answer, of either API."""
    try:
        answer = msgspec.json.decode(data, type=_Answer)
    except (ValueError, RecursionError) as error:
        raise ReplicaFailed(f"The model's server sent a malformed answer ({error}). Tell the operator.") from None
    if isinstance(answer.error, dict) and answer.error.get("code") == GENERATION_FAILED:
        raise InvalidRequest(read_error(data)["message"], code=GENERATION_FAILED)
    if answer.error:
        log.warning("A model's server failed: %s", error_kind(read_error(data)))
        raise ReplicaFailed("The model's server failed. Try again.", retry_after_s=1)
    chunk = Chunk(list(map(_read_choice, answer.choices or ())))
    if (usage := answer.usage) and usage.completion_tokens is not None:
        reused = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        chunk.usage = Usage(usage.prompt_tokens or 0, usage.completion_tokens, reused or 0)
    return chunk


class _Failure(Struct):
    error: Object | str


def error_kind(error: dict[str, str]) -> str:
    """For the log. Its message may quote a prompt, or name the operator's account."""
    return (error.get("code") or error.get("type") or "It gave no code.")[:100]


def read_error(data: bytes) -> dict[str, str]:
    """The `message` of an error answer, with its `code` and `param` if it has them."""
    try:
        error = msgspec.json.decode(data, type=_Failure).error
    except (ValueError, RecursionError):
        error = {}
    fields = {"message": error} if isinstance(error, str) else error
    texts = {name: value[:1000] for name, value in fields.items() if isinstance(value, str)}
    return {"message": data[:1000].decode(errors="replace")} | texts


def _read_choice(choice: _Choice) -> Piece:
    part = choice.delta or choice.message or _Part(choice.text)
    return Piece(
        choice.index,
        part.content or "",
        part.reasoning_content or part.reasoning or "",
        part.refusal or "",
        list(map(_read_call, part.tool_calls or ())),
        _read_logprobs(choice.logprobs) if choice.logprobs else None,
        choice.finish_reason,
        choice.stop_reason if isinstance(choice.stop_reason, str) else None,
    )


def _read_call(call: Object) -> Object:
    """Some servers send arguments as an object."""
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), dict | list):
        function["arguments"] = msgspec.json.encode(function["arguments"]).decode()
    return call


def _read_logprobs(logprobs: _Logprobs) -> list[Object]:
    if logprobs.content is not None:
        return [entry | {"top_logprobs": entry.get("top_logprobs") or []} for entry in logprobs.content]
    others = logprobs.top_logprobs or [None] * len(logprobs.tokens)
    return [
        {"token": token, "logprob": score, "top_logprobs": [{"token": t, "logprob": s} for t, s in (top or {}).items()]}
        for token, score, top in zip(logprobs.tokens, logprobs.token_logprobs, others, strict=False)
    ]
