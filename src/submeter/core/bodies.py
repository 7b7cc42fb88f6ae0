"""The whole answer to any request."""

from submeter.core.replies import Chunk
from submeter.core.requests import ChatRequest, EmbeddingRequest, Object, Request
from submeter.core.vectors import write_vectors
from submeter.core.wire import Writer


def whole_body(request: Request | EmbeddingRequest, reply: Chunk, request_id: str, created: float) -> Object:
    if isinstance(request, EmbeddingRequest):
        return write_vectors(request, reply)
    return Writer(request_id, request.model, created, chat=isinstance(request, ChatRequest)).whole(reply)
