"""The one path that every request takes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from submeter.core.fields import ModelKind
from submeter.core.replies import Chunk, Usage, join
from submeter.core.requests import EmbeddingRequest, Request
from submeter.core.vectors import shorten
from submeter.gateway.access import Access, Route
from submeter.gateway.cache.responses import ResponseCache
from submeter.gateway.call import Call
from submeter.gateway.conversations import Conversations
from submeter.gateway.keywords.matching import keywords_for
from submeter.gateway.keywords.prompts import screen_prompt
from submeter.gateway.pool import Pools
from submeter.gateway.quota import Quota
from submeter.gateway.rates import Rates
from submeter.gateway.reply import Reply
from submeter.gateway.validation import check_inputs, prepare
from submeter.store.files import FileStore


@dataclass(frozen=True)
class Pipeline:
    access: Access
    rates: Rates
    conversations: Conversations
    cache: ResponseCache
    quota: Quota
    pools: Pools
    files: FileStore

    async def generate(self, call: Call, asked: Request) -> AsyncGenerator[Chunk]:
        """Only the last chunk has usage, and it comes once the charge is durable. Close the generator to cancel."""
        route = self._route(call, asked.model, "chat")
        pool, keywords = self.pools[route.cluster.id], await keywords_for(route.endpoint)
        adapter = self.files.folders.url(route.custom.file_id) if route.custom else None
        async with self.conversations.turn(call, route, prepare(asked, route.endpoint, adapter)) as turn:
            request, reply = turn.request, Reply(asked.choices, keywords)
            if keywords:
                await screen_prompt(keywords, request, pool)
            async with self.cache.look_up(call, route, request) as slot:
                async with (
                    self.quota.reserve(call, route, None if slot.hit else request) as meter,
                    aclosing(slot.replay() if slot.hit else pool.stream(call, request)) as chunks,
                ):
                    async for chunk in chunks:
                        if call.first_token_s is None and not all(piece.empty for piece in chunk.pieces):
                            call.first_token_s = call.elapsed_s
                        if pieces := reply.push(meter.count(chunk)):
                            yield Chunk(pieces)
                        if meter.overrun or reply.cut_short:
                            break
                    reply.close("length" if meter.overrun else "stop")
                    meter.answer = call.answer(call, Chunk(reply.whole(), meter.usage)) if call.answer else None
                await slot.store(reply, meter.usage)
            await turn.record(reply)
        yield Chunk(reply.ending, meter.usage)

    async def embed(self, call: Call, request: EmbeddingRequest) -> Chunk:
        route = self._route(call, request.model, "embedding")
        pool = self.pools[route.cluster.id]
        check_inputs(request, route.endpoint, route.model)
        if keywords := await keywords_for(route.endpoint):
            await screen_prompt(keywords, request, pool)
        async with self.quota.reserve(call, route) as meter:
            reply = await pool.embed(call, request)
            if request.dimensions:
                reply.vectors = [shorten(vector, request.dimensions) for vector in reply.vectors]
            meter.usage, meter.answer = reply.usage or Usage(), call.answer(call, reply) if call.answer else None
        return reply

    async def whole(self, call: Call, request: Request | EmbeddingRequest) -> Chunk:
        if isinstance(request, EmbeddingRequest):
            return await self.embed(call, request)
        async with aclosing(self.generate(call, request)) as chunks:
            received = [chunk async for chunk in chunks]
        return Chunk(join(piece for chunk in received for piece in chunk.pieces), received[-1].usage)

    def _route(self, call: Call, name: str, kind: ModelKind) -> Route:
        route = self.access.route(call.caller, name, kind)
        if route.model.deprecated:
            call.headers["x-model-deprecated"] = "true"
            call.headers |= {"x-model-successor": route.model.successor} if route.model.successor else {}
        return route
