"""Cached replies: on disk until they expire or are crowded out, with the most recently used in memory too."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import accumulate

from cachetools import LRUCache
from sqlalchemy import Connection, Executable, bindparam, delete, func, insert, select

from submeter.store.database import Database, Departed
from submeter.store.schema import replies

MAX_ENTRY_BYTES = 2**20
_MEMORY_BYTES = 16 * 2**20
_OVERHEAD_BYTES = 300
_ALIKE = 8


@dataclass
class StoredReply:
    key: bytes
    tenant_id: str
    asked_at: float
    expires_at: float
    body: bytes = b""
    scope: bytes | None = None
    signature: str | None = None
    question: str | None = None
    vector: bytes | None = None
    sketch: bytes | None = None

    @property
    def size(self) -> int:
        return len(self.body) + len(self.question or "") + len(self.vector or b"") + _OVERHEAD_BYTES


_LIVE = select(*(replies.c[field.name] for field in fields(StoredReply))).where(replies.c.expires_at > bindparam("now"))
_BY_KEY = _LIVE.where(replies.c.key == bindparam("key"))
_BY_ID = _LIVE.where(replies.c.id.in_(bindparam("ids", expanding=True)))
_SIGNED = _LIVE.where(replies.c.scope == bindparam("scope"), replies.c.signature == bindparam("signature"))
_SIGNED = _SIGNED.order_by(replies.c.id.desc()).limit(_ALIKE)
_SKETCHES = select(replies.c.id, replies.c.sketch).where(
    replies.c.scope == bindparam("scope"), replies.c.id > bindparam("after"), replies.c.expires_at > bindparam("now")
)


class ReplyStore:
    def __init__(self, database: Database, limit_bytes: int, clock: Callable[[], float]) -> None:
        self._database, self._limit, self._clock = database, limit_bytes, clock
        self._recent = LRUCache[bytes, StoredReply](_MEMORY_BYTES, lambda entry: entry.size)
        self._purged_at: dict[str, float] = {}
        self._added = 0
        self._writing = asyncio.Lock()

    def recent(self, key: bytes) -> bytes | None:
        entry = self._recent.get(key)
        return entry.body if entry and entry.expires_at > self._clock() else None

    async def get(self, key: bytes) -> bytes | None:
        for entry in await self._read(_BY_KEY, key=key):
            if not self._purged(entry):
                self._recent[key] = entry
                return entry.body
        return None

    async def signed(self, scope: bytes, signature: str) -> list[StoredReply]:
        return await self._read(_SIGNED, scope=scope, signature=signature)

    async def by_id(self, ids: list[int]) -> list[StoredReply]:
        return await self._read(_BY_ID, ids=ids)

    async def sketches(self, scope: bytes, after: int, size: int) -> list[tuple[int, bytes]]:
        values = {"scope": scope, "after": after, "now": self._clock()}
        return await self._database.read(
            lambda connection: [(a, b) for a, b in connection.execute(_SKETCHES, values) if len(b) == size]
        )

    async def put(self, entry: StoredReply) -> None:
        def work(connection: Connection) -> None:
            connection.execute(delete(replies).where(replies.c.key == entry.key))
            connection.execute(insert(replies), vars(entry) | {"size": entry.size})

        async with self._writing:
            if entry.size > MAX_ENTRY_BYTES or self._purged(entry):
                return
            await self._database.write(work, entry.tenant_id)
            self._recent[entry.key] = entry
        self._added += entry.size
        if self._added > self._limit // 20:
            await self._make_room()

    async def forget(self, tenant_id: str) -> None:
        """What the tenant asked before now is no longer served here, nor stored when its reply arrives."""
        async with self._writing:
            self._purged_at[tenant_id] = self._clock()
            self._forget(lambda entry: entry.tenant_id == tenant_id)

    async def purge(self, tenant_id: str) -> int:
        """Every other gateway must `forget` first."""
        await self.forget(tenant_id)
        count = await self._database.erase(replies.c.id, replies.c.tenant_id == tenant_id)
        self._forget(lambda entry: entry.tenant_id == tenant_id)
        return count

    async def expire(self) -> None:
        """Clears this gateway's memory of what has expired."""
        now = self._clock()
        self._forget(lambda entry: entry.expires_at <= now)

    async def sweep(self, departed: Departed) -> None:
        """Removes what has expired or has lost its tenant."""
        await self._database.erase(replies.c.id, replies.c.expires_at <= self._clock())
        for gone in await departed(await self._make_room()):
            await self.purge(gone)

    async def _make_room(self) -> dict[str, int]:
        """The tenant that holds the most loses what would expire first. Returns the bytes that each then holds."""
        self._added = 0
        sizes = select(replies.c.tenant_id, func.sum(replies.c.size)).group_by(replies.c.tenant_id)
        held: dict[str, int] = await self._database.read(lambda connection: dict(connection.execute(sizes).all()))
        while (excess := sum(held.values()) - self._limit * 0.95) > 0:
            largest = max(held, key=held.__getitem__)
            held[largest] -= await self._evict(largest, excess) or held[largest]
        return held

    async def _evict(self, tenant_id: str, wanted_bytes: float) -> int:
        query = select(replies.c.key, replies.c.size).where(replies.c.tenant_id == tenant_id)

        def work(connection: Connection) -> dict[bytes, int]:
            oldest = connection.execute(query.order_by(replies.c.expires_at).limit(200)).all()
            enough = bisect_left(list(accumulate(row.size for row in oldest)), wanted_bytes) + 1
            sizes = {row.key: row.size for row in oldest[:enough]}
            connection.execute(delete(replies).where(replies.c.key.in_(sizes)))
            return sizes

        gone = await self._database.write(work, tenant_id)
        for key in gone:
            self._recent.pop(key, None)
        return sum(gone.values())

    def _purged(self, entry: StoredReply) -> bool:
        return entry.asked_at < self._purged_at.get(entry.tenant_id, 0)

    def _forget(self, which: Callable[[StoredReply], bool]) -> None:
        for key in [key for key, entry in list(self._recent.items()) if which(entry)]:
            del self._recent[key]

    async def _read(self, query: Executable, **values: object) -> list[StoredReply]:
        values["now"] = self._clock()
        return await self._database.read(
            lambda connection: [StoredReply(*row) for row in connection.execute(query, values)]
        )
