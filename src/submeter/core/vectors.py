"""Embeddings in OpenAI's format."""

import math
from array import array

import msgspec
from msgspec import Struct

from submeter.core.errors import InvalidRequest, ReplicaFailed
from submeter.core.replies import Chunk, Tokens, Usage
from submeter.core.requests import EmbeddingRequest, Object


def write_vectors(request: EmbeddingRequest, reply: Chunk) -> Object:
    """msgspec writes bytes as base64."""
    packed = request.encoding_format == "base64"
    tokens = reply.usage.prompt_tokens if reply.usage else 0
    return {
        "object": "list",
        "model": request.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector if packed else array("f", vector).tolist()}
            for index, vector in enumerate(reply.vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def shorten(vector: bytes, dimensions: int) -> bytes:
    """Its first values, at unit length."""
    values = array("f", vector)
    if dimensions > len(values):
        raise InvalidRequest(f"This model has {len(values)} dimensions. Ask for no more.", param="dimensions")
    length = math.hypot(*values[:dimensions]) or 1
    return vector if dimensions == len(values) else array("f", [x / length for x in values[:dimensions]]).tobytes()


class _Vector(Struct):
    embedding: bytes | list[float]
    index: int = 0


class _Usage(Struct):
    prompt_tokens: Tokens = 0


class _Answer(Struct):
    data: list[_Vector]
    usage: _Usage | None = None


def read_vectors(data: bytes, expected: int) -> Chunk:
    try:
        answer = msgspec.json.decode(data, type=_Answer)
        vectors = [array("f", each.embedding).tobytes() for each in sorted(answer.data, key=lambda each: each.index)]
    except (ValueError, RecursionError) as error:
        raise ReplicaFailed(f"The model's server sent a malformed answer ({error}). Tell the operator.") from None
    if len(set(map(len, vectors))) > 1 or not all(vectors):
        raise ReplicaFailed("The model's server sent empty or uneven vectors. Tell the operator.")
    if len(vectors) != expected:
        raise ReplicaFailed(f"The model's server sent {len(vectors)} vectors for {expected} inputs. Tell the operator.")
    return Chunk([], Usage(answer.usage.prompt_tokens if answer.usage else 0), vectors)
