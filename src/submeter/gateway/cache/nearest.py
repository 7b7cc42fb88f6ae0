"""Plain distance. Memory holds only the signs of each vector; the few entries whose signs agree most are then read."""

import asyncio
import time
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from submeter.store.replies import ReplyStore, StoredReply

_CANDIDATES = 16
_MAX_BYTES = 64 * 2**20
_SLICE_ROWS = 1000


def score(metric: str, first: bytes, second: bytes) -> float:
    """Higher is closer. For vectors of unit length, the three metrics give the same score."""
    a, b = np.frombuffer(first, np.float32), np.frombuffer(second, np.float32)
    if metric == "euclidean":
        return round(1 - float((a - b) @ (a - b)) / 2, 6)
    return round(float(a @ b) / (1 if metric == "dot_product" else float(np.sqrt((a @ a) * (b @ b))) or 1), 6)


def sketch(vector: bytes) -> bytes:
    signs = np.frombuffer(vector, np.float32) > 0
    return np.packbits(np.pad(signs, (0, -len(signs) % 64))).tobytes()


@dataclass
class _Index:
    ids: NDArray[np.int64]
    words: NDArray[np.uint64]
    """A column for each entry."""
    newest: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def extend(self, rows: list[tuple[int, bytes]]) -> None:
        """It empties `rows` a slice at a time: one call over them all, or freeing them at once, would hold the GIL."""
        ids, words = [self.ids], [self.words]
        while some := rows[-_SLICE_ROWS:]:
            del rows[-_SLICE_ROWS:]
            ids.append(np.array([number for number, _ in some], np.int64))
            words.append(np.frombuffer(b"".join(signs for _, signs in some), np.uint64).reshape(len(some), -1).T)
            time.sleep(0)  # The event loop need not wait out the switch interval.
        self.newest = max(int(part.max()) for part in ids[1:])
        self.ids, self.words = np.concatenate(ids), np.ascontiguousarray(np.hstack(words))

    def closest(self, wanted: NDArray[np.uint64]) -> list[int]:
        distances = np.zeros(len(self.ids), np.uint16)
        for row, word in zip(self.words, wanted, strict=True):
            distances += np.bitwise_count(row ^ word)
        places = np.argpartition(distances, _CANDIDATES)[:_CANDIDATES] if len(self.ids) > _CANDIDATES else slice(None)
        return list(self.ids[places].tolist())


class Nearest:
    def __init__(self, replies: ReplyStore) -> None:
        self._replies = replies
        self._indexes = LRUCache[bytes, _Index](_MAX_BYTES, lambda index: min(index.words.nbytes + 1000, _MAX_BYTES))

    async def to(self, scope: bytes, vector: bytes) -> list[StoredReply]:
        wanted = np.frombuffer(sketch(vector), np.uint64)
        for fresh in (False, True):
            if fresh or scope not in self._indexes or len(self._indexes[scope].words) != len(wanted):
                self._indexes[scope] = _Index(np.empty(0, np.int64), np.empty((len(wanted), 0), np.uint64))
            index = self._indexes[scope]
            async with index.lock:
                if added := await self._replies.sketches(scope, index.newest, wanted.nbytes):
                    await asyncio.to_thread(index.extend, added)
                    self._indexes[scope] = index  # It is weighed again.
                ids = await asyncio.to_thread(index.closest, wanted)
            found = await self._replies.by_id(ids)
            if 2 * len(found) >= len(ids):  # Otherwise too much of the index has expired.
                break
        return found
