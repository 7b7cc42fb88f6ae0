"""Routes the engine's outputs to the requests that they belong to. It runs on the event loop."""

import asyncio
import logging
from collections.abc import Callable

from submeter.core.replies import Piece
from submeter.engine.core.engine_loop import SequenceOutput
from submeter.engine.core.sequence import Sequence
from submeter.engine.errors import GenerationError
from submeter.engine.output.output_processor import OutputProcessor

log = logging.getLogger(__name__)


class RequestStream:
    """Buffers one request's deltas, so that a slow reader delays neither parsing nor the next token mask."""

    def __init__(self, processors: dict[Sequence, OutputProcessor]) -> None:
        self.processors = processors
        self.completion_tokens = 0
        self.unfinished_count = len(processors)
        self._deltas: list[Piece] = []
        self._error: Exception | None = None
        self._has_update = asyncio.Event()

    def add_delta(self, delta: Piece, token_count: int) -> None:
        self._deltas.append(delta)
        self.completion_tokens += token_count
        self.unfinished_count -= delta.finish_reason is not None
        self._has_update.set()

    def set_error(self, error: Exception) -> None:
        self._error = error
        self._has_update.set()

    @property
    def is_exhausted(self) -> bool:
        return not (self.unfinished_count or self._deltas)

    async def read_deltas(self) -> list[Piece]:
        """Waits for new deltas, and returns all of them."""
        await self._has_update.wait()
        if self._error:
            raise self._error
        self._has_update.clear()
        deltas, self._deltas = self._deltas, []
        return deltas


class OutputRouter:
    def __init__(self, cancel_sequences: Callable[[list[Sequence]], None]) -> None:
        self._cancel_sequences = cancel_sequences
        self._streams: dict[Sequence, RequestStream] = {}
        """Only for the unfinished sequences."""

    def open_stream(self, stream: RequestStream) -> None:
        self._streams |= dict.fromkeys(stream.processors, stream)

    def close_stream(self, stream: RequestStream) -> None:
        """Cancels the stream's unfinished sequences."""
        self._abort_sequences([sequence for sequence in stream.processors if sequence in self._streams])

    def close_all_streams(self) -> None:
        self._abort_sequences(list(self._streams))

    def route_outputs(self, outputs: list[SequenceOutput]) -> None:
        for output in outputs:
            if (stream := self._streams.get(output.sequence)) is None:
                continue  # It was sampled before the engine saw the cancellation.
            processor = stream.processors[output.sequence]
            previous_count = processor.token_count
            try:
                delta = processor.process_output(output)
            except Exception as error:  # It fails this request alone.
                if not isinstance(error, GenerationError):
                    log.exception("Parsing a completion failed")
                stream.set_error(error)
                self.close_stream(stream)
                continue
            stream.add_delta(delta, processor.token_count - previous_count)
            if delta.finish_reason:
                self._abort_sequences([output.sequence])

    def _abort_sequences(self, sequences: list[Sequence]) -> None:
        if running := [sequence for sequence in sequences if not sequence.is_finished]:
            self._cancel_sequences(running)
        for sequence in sequences:
            self._streams.pop(sequence).processors[sequence].close()
