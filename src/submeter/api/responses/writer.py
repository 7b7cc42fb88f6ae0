"""Writes one response, whole or as events."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import count

from submeter.api.blocks import Block, Blocks, Step
from submeter.api.items import show_item
from submeter.api.parts import calling, given
from submeter.api.responses.request import ResponseRequest
from submeter.api.streaming import named_event
from submeter.core.errors import SubmeterError
from submeter.core.items import Item
from submeter.core.replies import Chunk, Usage
from submeter.core.requests import Message, Object
from submeter.gateway.call import Call

_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "text": ("msg", "response.output_text", "text"),
    "refusal": ("msg", "response.refusal", "refusal"),
    "call": ("fc", "response.function_call_arguments", "arguments"),
}
"""For each kind of block: how its id begins, how its events' names begin, and the field that holds its text."""


class ResponseWriter:
    def __init__(
        self, call: Call, asked: ResponseRequest, keep: Callable[[Object, list[Item]], Awaitable[None]]
    ) -> None:
        """`keep` is given the finished response and its output, before the client is."""
        self._call_id, self._head, self._keep = call.id, _head(call, asked), keep
        self._blocks, self._numbers = Blocks(), count()
        self._started = False
        self._output: list[Object] = []

    async def whole(self, chunk: Chunk) -> Object:
        self._last_events(chunk)
        return await self._finish(chunk.usage or Usage())

    def more(self, chunk: Chunk) -> bytes:
        return self._write(self._events(self._blocks.push(chunk.pieces)))

    async def end(self, chunk: Chunk) -> bytes:
        events = self._last_events(chunk)
        response = await self._finish(chunk.usage or Usage())
        return self._write([*events, {"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: SubmeterError) -> bytes:
        """The schema has the error's fields at the top, and the SDK raises only if they are under `error` too."""
        failed = {
            "status": "failed",
            "output": self._output,
            "error": {"code": "server_error", "message": error.message},
        }
        told = {**error.body()["error"], **error.body(), "type": "error"}
        return self._write([told, {"type": "response.failed", "response": self._head | failed}])

    def _last_events(self, chunk: Chunk) -> list[Object]:
        return [*self._events(self._blocks.push(chunk.pieces)), *self._events(self._blocks.close())]

    async def _finish(self, usage: Usage) -> Object:
        reason = _CUT_SHORT.get(self._blocks.finish_reason or "")
        response = self._head | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        await self._keep(response, list(map(self._item, self._blocks.begun)))
        return response

    def _write(self, events: Iterable[Object]) -> bytes:
        if not self._started:
            opening = ({"type": f"response.{name}", "response": self._head} for name in ("created", "in_progress"))
            self._started, events = True, [*opening, *events]
        return b"".join(named_event(event | {"sequence_number": next(self._numbers)}) for event in events)

    def _events(self, steps: Iterable[Step]) -> Iterator[Object]:
        for what, block, text, logprobs in steps:
            _, prefix, field = _KINDS[block.kind]
            place: Object = {"output_index": block.index}
            inside = place | {"item_id": self._id(block)} | ({} if block.kind == "call" else {"content_index": 0})
            if what == "more":
                yield {"type": f"{prefix}.delta", **inside, "delta": text, **_scores(block, logprobs)}
                continue
            item = self._show(block)
            parts = item.get("content", ())
            if what == "begin":
                item |= {"status": "in_progress"} | ({"content": []} if parts else {})
                yield {"type": "response.output_item.added", **place, "item": item}
                yield from ({"type": "response.content_part.added", **inside, "part": part} for part in parts)
            else:
                if self._blocks.finish_reason in _CUT_SHORT and block.kind != "reasoning":
                    item["status"] = "incomplete"
                self._output.append(item)
                more = _scores(block, block.logprobs) | given(name=item.get("name"))
                yield {"type": f"{prefix}.done", **inside, field: block.text, **more}
                yield from ({"type": "response.content_part.done", **inside, "part": part} for part in parts)
                yield {"type": "response.output_item.done", **place, "item": item}

    def _id(self, block: Block) -> str:
        return f"{_KINDS[block.kind][0]}_{self._call_id}{block.index:04x}"

    def _item(self, block: Block) -> Item:
        if block.kind == "call":
            return Item(self._id(block), calling(block.call_id, block.name, block.text))
        if block.kind == "reasoning":
            return Item(self._id(block), Message("assistant", reasoning_content=block.text))
        return Item(self._id(block), Message("assistant", block.text))

    def _show(self, block: Block) -> Object:
        item = show_item(self._item(block))
        if block.kind == "refusal":
            item["content"] = [{"type": "refusal", "refusal": block.text}]
        elif block.kind == "text":
            item["content"][0] |= _scores(block, block.logprobs)
        return item


def _scores(block: Block, entries: Iterable[Object]) -> Object:
    def score(entry: Object) -> Object:
        spelled = entry.get("bytes") or list(entry["token"].encode())
        return {"token": entry["token"], "logprob": entry["logprob"], "bytes": spelled}

    if block.kind != "text":
        return {}
    return {"logprobs": [score(each) | {"top_logprobs": list(map(score, each["top_logprobs"]))} for each in entries]}


def _head(call: Call, asked: ResponseRequest) -> Object:
    echoed = ("model", "instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "reasoning")
    return {
        "id": f"resp_{call.id}",
        "object": "response",
        "created_at": int(call.began),
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        **{name: getattr(asked, name) for name in echoed},
        **given(user=asked.user, safety_identifier=asked.safety_identifier, top_logprobs=asked.top_logprobs),
        "conversation": {"id": asked.conversation_id} if asked.conversation else None,
        "metadata": asked.metadata or {},
        "store": asked.store is not False,
        "text": asked.text or {"format": {"type": "text"}},
        "tools": [{"parameters": None, "strict": None} | given(**tool) for tool in asked.tools or ()],
        "tool_choice": asked.tool_choice or "auto",
        "parallel_tool_calls": asked.parallel_tool_calls is not False,
        "background": False,
        "truncation": "disabled",
    }
