"""The routes of a chat worker. Every completion is an OpenAI stream, and every chunk carries the usage so far."""

import asyncio
import contextlib
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from submeter.core import wire
from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.core.replies import Chunk, Piece, Usage, join
from submeter.core.requests import ChatRequest, CompletionRequest, Request, parse
from submeter.core.worker import WorkerSpec
from submeter.engine.adapters.cache import AdapterCache
from submeter.engine.core.engine_loop import EngineLoop, SequenceOutput
from submeter.engine.core.model_runner import ModelRunner
from submeter.engine.core.sequence import Sequence
from submeter.engine.errors import GenerationError
from submeter.engine.input.request_processor import Prompt, RequestProcessor
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.loader import load_checkpoint, load_runner
from submeter.engine.models.config import ModelConfig
from submeter.engine.output.output_processor import OutputProcessor
from submeter.engine.output.output_router import OutputRouter, RequestStream

_EVICTION_INTERVAL_S = 5


def load_generation_service(spec: WorkerSpec) -> "GenerationService":
    checkpoint = load_checkpoint(spec)
    tokenizer = Tokenizer(checkpoint.directory)
    return GenerationService(spec, checkpoint.config, tokenizer, load_runner(spec, checkpoint, tokenizer))


class GenerationService:
    def __init__(self, spec: WorkerSpec, config: ModelConfig, tokenizer: Tokenizer, runner: ModelRunner) -> None:
        self.context_tokens, self.concurrency = runner.limits.context_tokens, runner.limits.concurrency
        self.precision, self.fallback_reason = runner.precision, runner.fallback_reason
        self._reuses_prefixes = spec.prefix_reuse
        self._grammar_executor = ThreadPoolExecutor(4)
        """Separate, so that slow schemas delay no request that has none."""
        self._one_token_executor = ThreadPoolExecutor(1)
        self._request_processor = RequestProcessor(tokenizer, config.vocab_size, self.context_tokens)
        self._adapter_cache = AdapterCache(runner, config, Path(spec.cache_dir))
        self._runner, self._engine = runner, EngineLoop(runner)
        self._output_router = OutputRouter(self._engine.cancel_sequences)

    @property
    def step_started_at(self) -> float | None:
        return self._engine.step_started_at

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._handle_completion),
            web.post("/v1/completions", self._handle_completion),
            web.post("/v1/tokenize", self._handle_tokenize),
            web.post("/v1/detokenize", self._handle_detokenize),
        ]

    async def run(self, model_thread: Executor) -> None:
        def emit_outputs(outputs: list[SequenceOutput]) -> None:
            loop.call_soon_threadsafe(self._output_router.route_outputs, outputs)

        loop = asyncio.get_running_loop()
        engine_future = loop.run_in_executor(model_thread, self._engine.run, emit_outputs)
        try:
            while not (await asyncio.wait([engine_future], timeout=_EVICTION_INTERVAL_S))[0]:
                self._adapter_cache.evict_idle_adapters()
        finally:
            self.stop()
        engine_future.result()

    def stop(self) -> None:
        self._engine.stop()
        self._output_router.close_all_streams()

    async def _handle_tokenize(self, http_request: web.Request) -> web.Response:
        request = parse(await http_request.read(), ChatRequest)
        return web.json_response(
            {"count": await asyncio.to_thread(self._request_processor.count_prompt_tokens, request)}
        )

    async def _handle_detokenize(self, http_request: web.Request) -> web.Response:
        """Returns the text of each prompt, for the gateway's keyword filter."""
        request = parse(await http_request.read(), CompletionRequest)
        prompts = await asyncio.to_thread(self._request_processor.build_prompts, request)
        return web.json_response([self._request_processor.decode_prompt(prompt.token_ids) for prompt in prompts])

    async def _handle_completion(self, http_request: web.Request) -> web.StreamResponse:
        body = await http_request.read()
        request: Request = parse(body, ChatRequest) if "chat" in http_request.path else parse(body, CompletionRequest)
        has_grammar = isinstance(request, ChatRequest) and (request.tools or request.response_format)
        executor = self._grammar_executor if has_grammar else None
        loop = asyncio.get_running_loop()
        prompts, processors = await loop.run_in_executor(executor, self._build_choices, request)
        if request.adapter:
            adapter = await self._adapter_cache.get_adapter(request.adapter)
            for sequence in processors:
                sequence.adapter = adapter
        if sequences := [sequence for sequence in processors if sequence.prompt_length == 1]:
            await loop.run_in_executor(self._one_token_executor, self._runner.prepare_one_token_prompts, sequences)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._output_router.open_stream(stream := RequestStream(processors))
        try:
            self._engine.submit_sequences(list(processors))
            with contextlib.suppress(ConnectionError):
                await response.prepare(http_request)
                await _write_events(response, request, prompts, stream)
        finally:
            self._output_router.close_stream(stream)
        return response

    def _build_choices(self, request: Request) -> tuple[list[Prompt], dict[Sequence, OutputProcessor]]:
        """Returns the request's prompts, and `n` sequences for each, in the order of the choices."""
        request_processor = self._request_processor
        prompts, processors = request_processor.build_prompts(request), {}
        cache_salt = f"{request.cache_salt} {request.adapter}".encode() if self._reuses_prefixes else None
        for index, prompt in enumerate(prompt for prompt in prompts for _ in range(request.n or 1)):
            processor = OutputProcessor(
                request, index, prompt, request_processor.tokenizer, request_processor.vocab_size
            )
            sequence = Sequence(
                prompt.token_ids,
                request_processor.build_sampling_params(request, prompt, index),
                cache_salt=cache_salt,
                priority=request.priority or 0,
                wait_for_token_mask=processor.wait_for_token_mask,
            )
            processors[sequence] = processor
        return prompts, processors


async def _write_events(
    response: web.StreamResponse, request: Request, prompts: list[Prompt], stream: RequestStream
) -> None:
    writer = wire.Writer("replica", request.model, time.time(), chat=isinstance(request, ChatRequest))
    n, sequences = request.n or 1, list(stream.processors)
    first_sequences, prompt_tokens = sequences[::n], sum(len(prompt.token_ids) for prompt in prompts)
    echoes = [Piece(index, text) for index in range(len(sequences)) if (text := prompts[index // n].echo_text)]
    await response.write(wire.event(writer.chunk(Chunk([], Usage(prompt_tokens)))))
    while not stream.is_exhausted:
        try:
            deltas = await stream.read_deltas()
        except GenerationError as error:
            await response.write(wire.event(InvalidRequest(str(error), code=wire.GENERATION_FAILED).body()))
            break
        except Exception:
            await response.write(wire.event(SubmeterError("The worker could not parse the completion.").body()))
            break
        if echoes or len(deltas) > 1 or deltas[0].tool_calls:
            deltas, echoes = join(echoes + deltas), []
        cached_tokens = sum([sequence.cached_prompt_count or 0 for sequence in first_sequences])
        usage = Usage(prompt_tokens, stream.completion_tokens, cached_tokens)
        await response.write(wire.event(writer.chunk(Chunk(deltas, usage))))
    await response.write_eof(wire.DONE)
