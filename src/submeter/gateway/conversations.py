"""A turn in a conversation: the server supplies what was said before, and keeps what is said now."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from submeter.core.errors import Conflict, InvalidRequest, Unavailable
from submeter.core.items import Item, fold, itemize
from submeter.core.requests import MAX_BODY_BYTES, ChatRequest, Message, Request
from submeter.gateway.access import Route
from submeter.gateway.call import Call
from submeter.gateway.reply import Reply
from submeter.store.conversations import ConversationStore
from submeter.store.database import uninterrupted
from submeter.store.responses import ResponseStore


@dataclass(slots=True)
class Turn:
    request: Request
    """With the whole history."""
    keep: Callable[[Message], Awaitable[None]] | None = None

    async def record(self, reply: Reply) -> None:
        """A turn that failed or was filtered leaves no trace, so it can be sent again."""
        if self.keep and not reply.filtered:
            (said,) = reply.whole()
            calls = [{name: value for name, value in call.items() if name != "index"} for call in said.tool_calls]
            await self.keep(Message("assistant", said.text or said.refusal, tool_calls=calls or None))


class Conversations:
    def __init__(self, store: ConversationStore, responses: ResponseStore) -> None:
        self.store, self.responses = store, responses
        self._busy: set[tuple[str, str]] = set()
        self._ended: set[tuple[str, str]] = set()

    @contextlib.asynccontextmanager
    async def turn(self, call: Call, route: Route, request: Request) -> AsyncIterator[Turn]:
        if not isinstance(request, ChatRequest) or request.conversation is None:
            yield Turn(request)
            return
        if request.choices > 1:
            raise InvalidRequest("A conversation takes one reply a turn. Remove `n`.", param="n")
        given, new = request.conversation, request.messages
        name = given if isinstance(given, str) else str(given.get("id"))
        async with self.resume(call, route, name) as history:
            whole = replace(request, messages=bounded([*fold(history), *new], "conversation"), conversation=None)
            yield Turn(whole, lambda said: self.store.change(call.caller.tenant.id, name, itemize([*new, said])))

    @contextlib.asynccontextmanager
    async def resume(self, call: Call, route: Route, name: str) -> AsyncIterator[list[Item]]:
        """Gives the history, and keeps other turns out meanwhile."""
        cache, which = route.endpoint.cache, (call.caller.tenant.id, name)
        if not (cache and cache.conversational):
            message = "This endpoint keeps no conversations. Ask for `conversational: true` in its `cache`."
            raise InvalidRequest(message, param="conversation")
        busy = Conflict("This conversation has a turn under way. Wait for it.", param="conversation", retry_after_s=1)
        if which in self._busy:
            raise busy
        # A replica's copy of the context is of no use past the TTL.
        call.conversation, call.salt = name, f"-{call.began // cache.ttl_s:.0f}"
        self._busy.add(which)
        try:
            if not (conversation := await self.store.begin_turn(call.caller.tenant, name)):
                raise busy
            yield list(conversation.items.values())
        finally:
            self._ended.add(which)
            with contextlib.suppress(Unavailable):  # `tidy` comes round to it.
                await uninterrupted(self._release(which))

    async def tidy(self) -> None:
        """Frees the conversations whose turns ended while the database was away."""
        for which in self._ended.copy():
            await self._release(which)

    async def _release(self, which: tuple[str, str]) -> None:
        if which in self._ended:
            self._ended.remove(which)
            try:
                await self.store.end_turn(*which)
            except BaseException:
                self._ended.add(which)
                raise
            self._busy.remove(which)


def bounded(history: list[Message], param: str) -> list[Message]:
    if len(msgspec.json.encode(history)) > MAX_BODY_BYTES:
        raise InvalidRequest("This conversation is over 32 MiB. Start another.", param=param)
    return history
