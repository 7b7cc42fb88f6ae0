"""Looks a request up, lets only one of several identical misses call the model, and stores what it gets."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

import msgspec

from submeter.core.errors import Unavailable
from submeter.core.replies import Chunk, Usage
from submeter.core.requests import Request
from submeter.gateway.access import Access, Route
from submeter.gateway.cache.keys import key_of
from submeter.gateway.cache.options import read_options
from submeter.gateway.cache.semantic import Question, SemanticSearch
from submeter.gateway.call import Call
from submeter.gateway.pool import Pools
from submeter.gateway.reply import Reply
from submeter.store.replies import ReplyStore, StoredReply


class Slot:
    """A request's place in the cache. This one is for a request that has none."""

    hit: bytes | None = None

    async def replay(self) -> AsyncGenerator[Chunk]:
        assert self.hit
        yield msgspec.msgpack.decode(self.hit, type=Chunk)

    async def store(self, reply: Reply, usage: Usage) -> None:
        pass


@dataclass
class _Hit(Slot):
    hit: bytes


@dataclass
class _Vacancy(Slot):
    replies: ReplyStore
    entry: StoredReply
    question: Question | None

    async def store(self, reply: Reply, usage: Usage) -> None:
        if reply.complete:
            self.entry.body = msgspec.msgpack.encode(Chunk(reply.whole(), usage))
            if self.question:
                await self.question.file(self.entry)
            with contextlib.suppress(Unavailable):  # The reply is paid for, and the store has logged its trouble.
                await self.replies.put(self.entry)


class ResponseCache:
    def __init__(self, replies: ReplyStore, access: Access, pools: Pools) -> None:
        self._replies, self._semantic = replies, SemanticSearch(replies, access, pools)
        self._under_way: dict[bytes, asyncio.Future[bool]] = {}
        """Each result says whether the miss was cancelled, so that another should take its place."""

    async def purge(self, tenant_id: str) -> int:
        return await self._replies.purge(tenant_id)

    @contextlib.asynccontextmanager
    async def look_up(self, call: Call, route: Route, request: Request) -> AsyncIterator[Slot]:
        if route.endpoint.cache:
            call.headers["x-cache"] = "MISS"
        if (options := read_options(route.endpoint.cache, call.asked)) is None:
            yield Slot()
            return
        context = (call.caller.tenant.id, route.endpoint.id, route.model.edition, options.labels)
        key = key_of(context, request)
        while key in self._under_way and await asyncio.shield(self._under_way[key]):
            pass
        if hit := self._replies.recent(key):
            yield _found(call, hit)
            return
        outcome, cancelled = asyncio.Future[bool](), False
        if not call.background:  # A live request must not wait behind one that may be held up for hours.
            self._under_way.setdefault(key, outcome)
        try:
            hit = await self._replies.get(key)
            question = None if hit else await self._semantic.question(call, route, context, request)
            if question and options.semantic:
                hit = await question.answer(options.threshold)
            if not hit:
                call.cache = "miss"
                entry = StoredReply(key, call.caller.tenant.id, call.began, call.began + options.ttl_s)
                yield _Vacancy(self._replies, entry, question)
                return
        except asyncio.CancelledError, GeneratorExit:
            cancelled = True
            raise
        finally:
            if self._under_way.get(key) is outcome:
                self._under_way.pop(key).set_result(cancelled)
        yield _found(call, hit)


def _found(call: Call, body: bytes) -> Slot:
    call.cache, call.headers["x-cache"] = "hit", "HIT"
    return _Hit(body)
