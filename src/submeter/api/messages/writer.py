"""Writes one message, whole or as events."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from submeter.api.blocks import Block, Blocks, Step
from submeter.api.errors import anthropic_body
from submeter.api.messages.request import MessageRequest
from submeter.api.streaming import named_event
from submeter.core.errors import ReplicaFailed, SubmeterError
from submeter.core.replies import Chunk, Usage
from submeter.core.requests import Object
from submeter.gateway.call import Call

_CUT_SHORT = {"length": "max_tokens", "content_filter": "refusal"}
_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "call": ("input_json_delta", "partial_json")}


class MessageWriter:
    def __init__(self, call: Call, asked: MessageRequest) -> None:
        self._head = {"id": f"msg_{call.id}", "type": "message", "role": "assistant", "model": asked.model}
        self._shows_thinking = asked.shows_thinking
        self._blocks = Blocks()
        self._started = False

    def whole(self, chunk: Chunk) -> Object:
        steps = (*self._push(chunk), *self._blocks.close())
        content = [self._show(step.block) for step in steps if step.what == "end"]
        return self._head | {"content": content, **self._stop(), "usage": _usage(chunk.usage)}

    def more(self, chunk: Chunk) -> bytes:
        return self._write(map(self._event, self._push(chunk)))

    async def end(self, chunk: Chunk) -> bytes:
        events = [*map(self._event, self._push(chunk)), *map(self._event, self._blocks.close())]
        ending = {"type": "message_delta", "delta": self._stop(), "usage": _usage(chunk.usage)}
        return self._write([*events, ending, {"type": "message_stop"}])

    def failure(self, error: SubmeterError) -> bytes:
        return named_event(anthropic_body(error, error.status))

    def _push(self, chunk: Chunk) -> Iterator[Step]:
        shown = chunk.pieces if self._shows_thinking else [replace(piece, reasoning="") for piece in chunk.pieces]
        return self._blocks.push(shown)

    def _write(self, events: Iterable[Object]) -> bytes:
        if not self._started:
            empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(None)}
            self._started, events = True, [{"type": "message_start", "message": self._head | empty}, *events]
        return b"".join(map(named_event, events))

    def _event(self, step: Step) -> Object:
        place = {"index": step.block.index}
        if step.what == "begin":
            return {"type": "content_block_start", **place, "content_block": self._show(step.block)}
        if step.what == "end":
            return {"type": "content_block_stop", **place}
        kind, field = _DELTAS.get(step.block.kind, ("text_delta", "text"))
        return {"type": "content_block_delta", **place, "delta": {"type": kind, field: step.text}}

    def _show(self, block: Block) -> Object:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": self._input(block)}
        return {"type": "text", "text": block.text}

    def _input(self, block: Block) -> Object:
        """It is empty only where `stop_reason` warns against running the call."""
        try:
            return msgspec.json.decode(block.text or "{}", type=Object)
        except ValueError, RecursionError:
            if self._blocks.finish_reason in _CUT_SHORT:
                return {}
            raise ReplicaFailed("The model's tool call is not a JSON object. Make the tool `strict`.") from None

    def _stop(self) -> Object:
        if self._blocks.stop and self._blocks.finish_reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": self._blocks.stop}
        kinds = {block.kind for block in self._blocks.begun}
        natural = "tool_use" if "call" in kinds else "refusal" if "refusal" in kinds else "end_turn"
        return {"stop_reason": _CUT_SHORT.get(self._blocks.finish_reason or "", natural), "stop_sequence": None}


def _usage(usage: Usage | None) -> Object:
    """Here the input does not include what was read from a cache."""
    usage = usage or Usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.reused_tokens,
        "cache_read_input_tokens": usage.reused_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
