"""Finds the stored reply to a question that means the same."""

import asyncio
from dataclasses import dataclass
from functools import cached_property

from submeter.core.errors import SubmeterError
from submeter.core.requests import EmbeddingRequest, Request
from submeter.core.specs import CacheSpec
from submeter.core.vectors import shorten
from submeter.gateway import meaning
from submeter.gateway.access import Access, Route
from submeter.gateway.cache.keys import instructions, key_of, split_question
from submeter.gateway.cache.nearest import Nearest, score, sketch
from submeter.gateway.call import Call
from submeter.gateway.keywords.matching import keywords_for
from submeter.gateway.pool import Pool, Pools
from submeter.store.replies import ReplyStore, StoredReply

EMBEDDER_PATIENCE_S = 2
_MAX_INSTRUCTIONS = 32_000
_MAX_QUESTION = 100_000
_REMOTE_BYTES_PER_TOKEN = 2
"""A remote embedder may cut a text without a word, so it is sent only what surely fits."""


class SemanticSearch:
    def __init__(self, replies: ReplyStore, access: Access, pools: Pools) -> None:
        self.replies, self.nearest = replies, Nearest(replies)
        self._access, self._pools = access, pools

    async def question(self, call: Call, route: Route, context: object, request: Request) -> Question | None:
        """None if the request can match only exactly."""
        spec, embedder = route.endpoint.cache, self._access.embedder(route.endpoint)
        if not (spec and spec.mode != "standard" and embedder and (split := split_question(request))):
            return None
        (text, rest), model = split, embedder.model
        if len(text) > _MAX_QUESTION:
            return None
        if not model.facts and len(text.encode()) > _REMOTE_BYTES_PER_TOKEN * (model.context_tokens or 512):
            return None
        if spec.verify and (
            (len(before := instructions(rest)) > _MAX_INSTRUCTIONS) or not meaning.leaves_wording_aside(before)
        ):
            return None
        if (keywords := await keywords_for(embedder.endpoint)) and keywords.search(text)[1]:
            return None
        scope = key_of((context, model.edition, spec.dimensions), rest)
        return Question(self, call, spec, self._pools[embedder.cluster.id], scope, text)


@dataclass
class Question:
    search: SemanticSearch
    call: Call
    spec: CacheSpec
    embedder: Pool
    scope: bytes
    """Entries that are equal in all but the question share it."""
    text: str
    _embedded: bool = False
    _vector: bytes | None = None

    async def answer(self, threshold: float) -> bytes | None:
        """The check of meaning comes first: it rules out nearly everything by an index, with nothing embedded."""
        if self.spec.verify:
            alike = await self.search.replies.signed(self.scope, self._signature) if self._signature else []
            found = [entry for entry in alike if meaning.same_meaning(self.text, entry.question or "")]
            vector = await self._embed() if found else None
        else:
            vector = await self._embed()
            found = await self.search.nearest.to(self.scope, vector) if vector else []
        found = [each for each in found if len(each.vector or b"") == len(vector or b"")]  # A remote model may change.
        scored = [(score(self.spec.metric, vector, each.vector), each.body) for each in found if vector and each.vector]
        if not scored or (best := max(scored))[0] < threshold:
            return None
        self.call.headers["x-cb-match-score"] = f"{best[0]:.4f}"
        return best[1]

    async def file(self, entry: StoredReply) -> None:
        """Makes the entry findable by meaning, if it can be."""
        if (self._signature or not self.spec.verify) and (vector := await self._embed()):
            entry.scope, entry.signature, entry.question = self.scope, self._signature, self.text
            entry.vector, entry.sketch = vector, sketch(vector)

    @cached_property
    def _signature(self) -> str | None:
        return meaning.signature(self.text)

    async def _embed(self) -> bytes | None:
        """None if the embedder is down or slow, or the text is longer than its window."""
        self.embedder.wake()
        if not self._embedded and self.embedder.status.ready:
            self._embedded = True
            try:
                async with asyncio.timeout(EMBEDDER_PATIENCE_S):
                    (vector,) = (
                        await self.embedder.embed(self.call, EmbeddingRequest(model="", input=self.text))
                    ).vectors
            except SubmeterError, TimeoutError:
                return None
            self._vector = shorten(vector, min(self.spec.dimensions or len(vector), len(vector) // 4))
        return self._vector
