"""The interface between the embedding service and a device."""

from typing import Protocol

from submeter.engine.arrays import FloatArray


class Encoder(Protocol):
    precision: str
    """The arithmetic in use: `int8`, `bfloat16` or `float32`."""
    fallback_reason: str
    """Why a slower arithmetic than the default is in use. Empty if none is."""
    step_tokens: int
    """A step takes no further text once it has this many tokens."""
    step_texts: int

    def set_thread_count(self, thread_count: int) -> None: ...

    def embed_texts(self, texts: list[list[int]]) -> FloatArray:
        """Takes each text's token ids, and returns [texts, dimensions]."""
