"""Where vLLM and llama.cpp depart from OpenAI's API. Both count each choice apart, so their counts are added here."""

import msgspec
from msgspec import Struct

from submeter.core.engines import Engine
from submeter.core.errors import InvalidRequest
from submeter.core.replies import Chunk, Tokens, Usage
from submeter.core.requests import ChatRequest, Object, Request
from submeter.core.tools import Offer
from submeter.gateway.reading import ReplyReader


def for_llama_cpp(request: Request) -> Object:
    """Its timings are its only running count, without which a reply that is cut short could not be metered."""
    fields: Object = msgspec.to_builtins(request)
    for name in ("echo", "suffix", "verbosity", "reasoning_effort"):  # It would ignore them.
        if fields.get(name):
            raise InvalidRequest(
                f"llama.cpp does not support `{name}`. Remove it.", code="unsupported_parameter", param=name
            )
    if isinstance(request, ChatRequest) and isinstance(request.tool_choice, dict) and (offer := Offer.of(request)):
        fields["tools"] = [{"type": "function", "function": function} for function in offer.functions]
        fields |= {"tool_choice": "required" if offer.required else "auto", "parallel_tool_calls": offer.parallel}
    if request.repetition_penalty:
        fields["repeat_penalty"] = request.repetition_penalty
    if fields.get("response_format") == {"type": "json_object"}:  # It enforces nothing without a schema.
        fields["response_format"] = {"type": "json_object", "schema": {"type": "object"}}
    return fields | {"timings_per_token": True}


def reader_for(engine: Engine, request: Request) -> ReplyReader:
    if engine == "vllm":
        return _Adding(request)
    return _LlamaCpp(request) if engine == "llama.cpp" else ReplyReader(request.choices)


class _Adding(ReplyReader):
    """Usage that comes with a choice is that choice's. A prompt counts once, however many choices it has."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.choices)
        self._per_prompt = request.n or 1
        self._prompts: dict[int, Usage] = {}
        self._generated: dict[int, int] = {}

    def chunk(self, data: bytes) -> Chunk:
        chunk = super().chunk(data)
        if counted := self._counted(chunk, data):
            index, usage = counted
            self._generated[index] = usage.completion_tokens
            if index % self._per_prompt == 0 or index // self._per_prompt not in self._prompts:
                self._prompts[index // self._per_prompt] = usage
            chunk.usage = Usage(
                sum(each.prompt_tokens for each in self._prompts.values()),
                sum(self._generated.values()),
                sum(each.reused_tokens for each in self._prompts.values()),
            )
        return chunk

    def _counted(self, chunk: Chunk, data: bytes) -> tuple[int, Usage] | None:
        return (chunk.pieces[0].index, chunk.usage) if chunk.usage and len(chunk.pieces) == 1 else None


class _Timings(Struct):
    cache_n: Tokens = 0
    prompt_n: Tokens = 0
    predicted_n: Tokens = 0


class _Timed(Struct):
    timings: _Timings | None = None


class _LlamaCpp(_Adding):
    """It gives no total: a count that comes alone is of the choice before it."""

    _index = 0

    def _counted(self, chunk: Chunk, data: bytes) -> tuple[int, Usage] | None:
        self._index = chunk.pieces[0].index if chunk.pieces else self._index
        if chunk.usage:
            return self._index, chunk.usage
        if so_far := msgspec.json.decode(data, type=_Timed).timings:
            return self._index, Usage(so_far.cache_n + so_far.prompt_n, so_far.predicted_n, so_far.cache_n)
        # What it sends with no count is part of a token that is counted with the next event.
        return (self._index, self._so_far(self._index)) if self._index in self._generated else None

    def _so_far(self, index: int) -> Usage:
        return msgspec.structs.replace(
            self._prompts[index // self._per_prompt], completion_tokens=self._generated[index]
        )
