"""Allocates the key/value cache's blocks, and indexes the full ones by prefix hash for reuse."""

import hashlib
from collections import OrderedDict

BLOCK_SIZE = 64
"""The number of tokens in a block."""


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_SIZE)


def hash_block(parent_hash: bytes, token_bytes: bytes) -> bytes:
    """Identifies a full block by its tokens and all earlier ones. The first block's parent is the cache salt."""
    return hashlib.blake2b(token_bytes + parent_hash, digest_size=16).digest()


class BlockPool:
    def __init__(self, block_count: int) -> None:
        self._empty_blocks = list(reversed(range(block_count)))
        """A stack: reusing the same few blocks keeps the resident memory small."""
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        """Unreferenced blocks that hold a reusable prefix, the least recently used first."""
        self._reference_counts = [0] * block_count
        self._blocks_by_hash: dict[bytes, int] = {}
        self._hashes_by_block: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._empty_blocks) + len(self._evictable_blocks)

    def allocate_block(self) -> int:
        if self._empty_blocks:
            block_id = self._empty_blocks.pop()
        else:
            block_id, _ = self._evictable_blocks.popitem(last=False)
            del self._blocks_by_hash[self._hashes_by_block.pop(block_id)]
        self._reference_counts[block_id] = 1
        return block_id

    def acquire_cached_block(self, block_hash: bytes) -> int | None:
        """Takes a reference to the block that was published under `block_hash`, unless it has been evicted."""
        block_id = self._blocks_by_hash.get(block_hash)
        if block_id is not None:
            self._evictable_blocks.pop(block_id, None)
            self._reference_counts[block_id] += 1
        return block_id

    def publish_block(self, block_id: int, block_hash: bytes) -> None:
        if block_hash not in self._blocks_by_hash:
            self._blocks_by_hash[block_hash], self._hashes_by_block[block_id] = block_id, block_hash

    def release_blocks(self, block_ids: list[int]) -> None:
        for block_id in reversed(block_ids):  # A prefix is then evicted from its end.
            self._reference_counts[block_id] -= 1
            if self._reference_counts[block_id] > 0:
                continue
            if block_id in self._hashes_by_block:
                self._evictable_blocks[block_id] = None
            else:
                self._empty_blocks.append(block_id)
