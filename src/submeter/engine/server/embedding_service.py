"""The route of an embedding worker. Texts from all requests are batched into the same steps."""

import asyncio
import heapq
import itertools
import time
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

import msgspec
from aiohttp import web

from submeter.core.replies import Chunk, Usage
from submeter.core.requests import EmbeddingRequest, parse
from submeter.core.vectors import write_vectors
from submeter.core.worker import WorkerSpec
from submeter.engine.cpu.core_allocator import CoreAllocator
from submeter.engine.models.files import MODEL_PATTERNS, resolve_model_directory
from submeter.engine.pooling.config import PoolingConfig
from submeter.engine.pooling.encoder import Encoder
from submeter.engine.pooling.loader import load_encoder
from submeter.engine.pooling.request_processor import EmbeddingRequestProcessor

_MAX_INLINE_BODY_BYTES = 2000
"""A smaller request is tokenized on the event loop, which is faster than a switch of threads."""
_MIN_CONCURRENCY = 64


class _QueuedText(NamedTuple):
    virtual_finish_time: int
    """In tokens: the virtual time of its request's arrival, plus its own length and those of its shorter texts."""
    arrival_index: int
    token_ids: list[int]
    result: asyncio.Future[bytes]


def load_embedding_service(spec: WorkerSpec) -> "EmbeddingService":
    directory = resolve_model_directory(spec.source, MODEL_PATTERNS, spec.revision)
    config = PoolingConfig.from_directory(directory)
    max_tokens = min(spec.context_tokens or config.max_tokens, config.max_tokens)
    processor = EmbeddingRequestProcessor(directory, config, max_tokens)
    encoder = load_encoder(spec, directory, config, processor)
    return EmbeddingService(encoder, processor, CoreAllocator(Path(spec.cache_dir)))


class EmbeddingService:
    """Schedules texts by fair queuing, so that a small request does not wait for a large one."""

    def __init__(self, encoder: Encoder, processor: EmbeddingRequestProcessor, core_allocator: CoreAllocator) -> None:
        self.context_tokens, self.concurrency = processor.max_tokens, max(encoder.step_texts, _MIN_CONCURRENCY)
        self.precision, self.fallback_reason = encoder.precision, encoder.fallback_reason
        self.step_started_at: float | None = None
        self._encoder, self._processor, self._core_allocator = encoder, processor, core_allocator
        self._queue: list[_QueuedText] = []
        self._virtual_time, self._arrival_counter = 0, itertools.count()
        self._has_work, self._is_stopped = asyncio.Event(), False

    def get_routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/embeddings", self._handle_embeddings)]

    async def run(self, model_thread: Executor) -> None:
        while await self._has_work.wait() and not self._is_stopped:
            if not (batch := self._schedule_step()):
                self._has_work.clear()
                continue
            self.step_started_at = time.monotonic()
            vectors = await asyncio.get_running_loop().run_in_executor(model_thread, self._run_step, batch)
            self.step_started_at = None
            for text, vector in zip(batch, vectors, strict=True):
                if not text.result.done():
                    text.result.set_result(vector)

    def stop(self) -> None:
        self._is_stopped = True
        self._has_work.set()

    async def _handle_embeddings(self, http_request: web.Request) -> web.Response:
        request = parse(body := await http_request.read(), EmbeddingRequest)
        tokenize = self._processor.tokenize_inputs
        texts = tokenize(request) if len(body) < _MAX_INLINE_BODY_BYTES else await asyncio.to_thread(tokenize, request)
        results, finish_time = [asyncio.Future[bytes]() for _ in texts], self._virtual_time
        for token_ids, result in sorted(zip(texts, results, strict=True), key=lambda pair: len(pair[0])):
            finish_time += len(token_ids)
            heapq.heappush(self._queue, _QueuedText(finish_time, next(self._arrival_counter), token_ids, result))
        self._has_work.set()
        chunk = Chunk([], Usage(sum(map(len, texts))), await asyncio.gather(*results))
        return web.Response(body=msgspec.json.encode(write_vectors(request, chunk)), content_type="application/json")

    def _schedule_step(self) -> list[_QueuedText]:
        batch: list[_QueuedText] = []
        token_count = 0
        while self._queue and token_count < self._encoder.step_tokens and len(batch) < self._encoder.step_texts:
            if not (text := heapq.heappop(self._queue)).result.done():
                self._virtual_time = max(self._virtual_time, text.virtual_finish_time)
                token_count += len(text.token_ids)
                batch.append(text)
        return batch

    def _run_step(self, batch: list[_QueuedText]) -> list[bytes]:
        with self._core_allocator.reserve_cores() as thread_count:
            self._encoder.set_thread_count(thread_count)
            embeddings = self._encoder.embed_texts([text.token_ids for text in batch])
        return [embedding.tobytes() for embedding in embeddings.astype("<f4", copy=False)]
