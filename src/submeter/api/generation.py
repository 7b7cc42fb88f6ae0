"""Chat, completions and embeddings, as bare ASGI: these are the routes whose speed counts."""

from starlette.types import Send

from submeter.api.streaming import send_stream, send_whole
from submeter.core import wire
from submeter.core.bodies import whole_body
from submeter.core.errors import SubmeterError
from submeter.core.replies import Chunk
from submeter.core.requests import ChatRequest, EmbeddingRequest, Request
from submeter.gateway.call import Call
from submeter.gateway.pipeline import Pipeline


async def generate(pipeline: Pipeline, call: Call, request: Request | EmbeddingRequest, send: Send) -> None:
    if isinstance(request, EmbeddingRequest) or not request.stream:
        await send_whole(call, whole_body(request, await pipeline.whole(call, request), call.id, call.began), send)
    else:
        await send_stream(call, pipeline.generate(call, request), _Events(call, request), send)


class _Events:
    def __init__(self, call: Call, request: Request) -> None:
        self._writer = wire.Writer(call.id, request.model, call.began, chat=isinstance(request, ChatRequest))
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)

    def more(self, chunk: Chunk) -> bytes:
        """One choice to an event, since many clients read only `choices[0]`."""
        return b"".join(wire.event(self._writer.chunk(Chunk([piece]))) for piece in chunk.pieces)

    async def end(self, chunk: Chunk) -> bytes:
        usage = wire.event(self._writer.chunk(Chunk([], chunk.usage))) if self._with_usage else b""
        return self.more(chunk) + usage + wire.DONE

    def failure(self, error: SubmeterError) -> bytes:
        return wire.event(error.body())
