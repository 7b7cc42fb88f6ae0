"""One cluster as the gateway sees it: a fair queue in front of links to the replicas that are ready."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from submeter.core.errors import Unavailable
from submeter.core.fleet import Load
from submeter.core.records import Cluster, Tenant
from submeter.core.replies import Chunk, Usage
from submeter.core.requests import (
    BACKGROUND,
    LIKELY_REPLY_TOKENS,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Request,
)
from submeter.core.status import ClusterStatus, State
from submeter.gateway.call import Call
from submeter.gateway.fairness import FairQueue, Ticket
from submeter.gateway.link import Disconnected, Link
from submeter.gateway.reading import BYTES_PER_TOKEN

START_WAIT_S = 120
_DOWN = (State.FAILED, State.WAITING, State.STOPPED)
RETRY_PAUSES_S = (0.1, 0.5, 1.5)
_NARROW = 4
"""A request for more replies than this is a flood in itself."""
_PREFIX_BYTES = 512
_PREFIX_WORTH = 1.5
"""In replies under way."""


class Pool:
    def __init__(self) -> None:
        self.status = ClusterStatus()
        self._capacity = 1
        self.queue, self._background = FairQueue(1), FairQueue(1, background=True)
        self._elsewhere: Sequence[Load] = ()
        self._background_elsewhere = self._live_elsewhere = 0
        self.links: dict[str, Link] = {}
        self._ready: list[Link] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._wakes = False
        self._tickets: set[Ticket] = set()
        """Those of live requests."""
        self._arrived_tokens, self._wanted = 0, False
        self._changed = asyncio.Event()
        self._wait_ends = asyncio.get_running_loop().time() + START_WAIT_S

    def update(self, cluster: Cluster, status: ClusterStatus) -> None:
        if self._ready or self.status.state in _DOWN:
            self._wait_ends = asyncio.get_running_loop().time() + START_WAIT_S
        lost = status.lost_since(self.status)
        self.status, self._wakes = status, bool(cluster.throughput)
        self.links |= {address.id: Link(address) for address in status.ready if address.id not in self.links}
        self._ready = [self.links[address.id] for address in status.ready]
        for link in list(self.links.values()):
            if link.address.id in lost or not (link.in_flight or link in self._ready):
                self._drop(link)
        if self._ready:
            self._capacity = sum(cluster.concurrency or link.address.concurrency for link in self._ready)
            self.share(self._elsewhere)
        self._changed.set()
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._wanted = True

    def share(self, elsewhere: Sequence[Load]) -> None:
        """This gateway may use the slots that the others leave, and at least an equal part."""
        self._elsewhere = elsewhere
        live = [load for load in elsewhere if load.running or load.waiting]
        self._live_elsewhere = sum(load.running + load.waiting for load in live)
        self._background_elsewhere = sum(bool(load.background) for load in elsewhere)
        left = self._capacity - sum(load.running for load in live)
        self.queue.resize(max(left, -(-self._capacity // (len(live) + 1))))
        self._leave_room()

    def load(self) -> Load:
        """Background work keeps a cluster awake, and never makes it grow."""
        backlog = sum(max(ticket.expected_tokens - ticket.served_tokens, 0) for ticket in self._tickets)
        return Load(
            self.queue.running, self.queue.waiting, self._background.running + self._background.waiting, backlog
        )

    def arrivals(self) -> float | None:
        """The tokens asked for since the last call. None if the cluster was not wanted at all."""
        arrived = self._arrived_tokens if self._arrived_tokens or self._wanted else None
        self._arrived_tokens, self._wanted = 0, False
        return arrived

    @property
    def closed(self) -> bool:
        return not (self.links or self._closing)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(link.close() for link in self.links.values()))

    async def stream(self, call: Call, request: Request | EmbeddingRequest) -> AsyncGenerator[Chunk]:
        """A request that has produced nothing yet moves to another replica if its own is lost."""
        ticket, prompt_tokens, prefix = _weigh(call.caller.tenant, request)
        live = not call.background
        try:
            if live:
                self._tickets.add(ticket)
                self._arrived_tokens += ticket.expected_tokens
                self.queue.enter(ticket)
                self._leave_room()
            if ticket.turn:
                await ticket.turn
            if not isinstance(request, EmbeddingRequest):
                priority = BACKGROUND if call.background else 0 if ticket.alone and request.choices <= _NARROW else 1
                request = replace(request, priority=priority, cache_salt=call.caller.tenant.id + call.salt)
            link, generated = None, 0
            for attempt in itertools.count():
                link = await self._pick(link, call.conversation or prefix)
                link.in_flight += ticket.slots
                try:
                    async with contextlib.aclosing(link.stream(request)) as chunks:
                        async for chunk in chunks:
                            generated += sum(bool(piece.finish_reason) or not piece.empty for piece in chunk.pieces)
                            if live:
                                usage = chunk.usage or Usage(prompt_tokens, generated)
                                self.queue.charge(ticket, usage.prompt_tokens + usage.completion_tokens)
                            yield chunk
                    return
                except Disconnected:
                    if generated or attempt == len(RETRY_PAUSES_S):
                        raise
                finally:
                    link.in_flight -= ticket.slots
                    if not link.in_flight and link not in self._ready:
                        self._drop(link)
                await asyncio.sleep(RETRY_PAUSES_S[attempt])
        finally:
            if live:
                self._arrived_tokens += (ticket.served_tokens - ticket.expected_tokens) * ticket.running
                self._tickets.remove(ticket)
                self.queue.leave(ticket)
                self._leave_room()

    @contextlib.asynccontextmanager
    async def spare_slot(self, tenant: Tenant, request: Request | EmbeddingRequest) -> AsyncIterator[None]:
        """Background work holds one around its whole call, so that it reserves no tokens while it waits."""
        ticket, *_ = _weigh(tenant, request)
        try:
            self._background.enter(ticket)
            if ticket.turn:
                await ticket.turn
            self._background.charge(ticket, ticket.expected_tokens)
            yield
        finally:
            self._background.leave(ticket)

    async def embed(self, call: Call, request: EmbeddingRequest) -> Chunk:
        (reply,) = [chunk async for chunk in self.stream(call, request)]
        return reply

    async def detokenize(self, request: CompletionRequest) -> list[str]:
        return await (await self._pick()).detokenize(request)

    async def tokenize(self, request: ChatRequest) -> int:
        return await (await self._pick()).tokenize(request)

    async def _pick(self, avoid: Link | None = None, prefix: str | bytes | None = None) -> Link:
        """The least busy replica, or the one that holds the prefix if that is hardly busier."""
        while not self._ready:
            if self._wakes and self.status.state is State.STOPPED:
                self._wanted, self._wait_ends = True, asyncio.get_running_loop().time() + START_WAIT_S
            elif self.status.state is State.WAITING and self.status.draining:  # Its own cores are about to be free.
                self._wait_ends = asyncio.get_running_loop().time() + START_WAIT_S
            elif self.status.state in _DOWN:
                message = "This model is not running. `submeter clusters` gives its owner the reason."
                raise Unavailable(message, code="model_unavailable")
            try:
                async with asyncio.timeout_at(self._wait_ends):
                    await self._changed.wait()
            except TimeoutError:
                raise Unavailable("This model is still starting.", code="model_starting", retry_after_s=10) from None
        self._ready.append(self._ready.pop(0))  # Equally busy replicas take turns.
        home = prefix and max(self._ready, key=lambda link: hash((prefix, link.address.id)))
        return min(self._ready, key=lambda link: (link is avoid, link.in_flight - _PREFIX_WORTH * (link is home)))

    def _leave_room(self) -> None:
        """Background work gets the slots that live requests leave, less a quarter for those about to come."""
        live = self.queue.running + self.queue.waiting + self._live_elsewhere
        self._background.resize(-(-(self._capacity - self._capacity // 4 - live) // (self._background_elsewhere + 1)))

    def _drop(self, link: Link) -> None:
        if self.links.get(link.address.id) is link:
            closing = asyncio.create_task(self.links.pop(link.address.id).close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)


def _weigh(tenant: Tenant, request: Request | EmbeddingRequest) -> tuple[Ticket, int, bytes | None]:
    """Its ticket, its prompt's likely tokens, and the prompt's start if a replica gains by having seen that."""
    if isinstance(request, EmbeddingRequest):
        prompt, slots, each = msgspec.json.encode(request.input), 1, 0
    else:
        prompt = msgspec.json.encode(request.messages if isinstance(request, ChatRequest) else request.prompt)
        slots, each = request.choices, min(request.max_tokens or LIKELY_REPLY_TOKENS, LIKELY_REPLY_TOKENS)
    prompt_tokens = len(prompt) // BYTES_PER_TOKEN
    prefix = prompt[:_PREFIX_BYTES] if each and len(prompt) > _PREFIX_BYTES else None
    return Ticket(tenant.id, tenant.weight, slots, prompt_tokens + each * slots), prompt_tokens, prefix


class Pools(dict[str, Pool]):
    """By cluster id."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """The environment holds the keys of remote models."""
        self._environment = environment
        self.links: WeakValueDictionary[str, Link] = WeakValueDictionary()
        """Those of all pools, by address."""

    def publish(self, cluster: Cluster, status: ClusterStatus) -> None:
        if cluster.id not in self:
            self[cluster.id] = Pool()
        self[cluster.id].update(cluster, status.keyed(self._environment))
        self.links.update(self[cluster.id].links)

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.values()))
