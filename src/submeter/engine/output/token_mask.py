"""Token masks, in the layout of `Sequence.wait_for_token_mask`, and their delivery to the model thread."""

from collections.abc import Iterable
from queue import SimpleQueue


class TokenMask:
    def __init__(self, vocab_size: int, bits: bytes = b"", *, allow_all: bool = False) -> None:
        """`bits` is truncated or padded to whole 32-bit words."""
        byte_count = -(-vocab_size // 32) * 4
        self._vocab_size = vocab_size
        self._bits = bytearray(bits[:byte_count].ljust(byte_count, b"\xff" if allow_all else b"\0"))

    def __bytes__(self) -> bytes:
        return bytes(self._bits)

    def set_tokens(self, token_ids: Iterable[int | None], *, allowed: bool) -> None:
        for token_id in token_ids:
            if token_id is not None and token_id < self._vocab_size:
                index, bit = token_id // 8, 1 << token_id % 8
                self._bits[index] = self._bits[index] | bit if allowed else self._bits[index] & ~bit


class TokenMaskChannel:
    """Carries one mask for each token. Once it is closed, no wait blocks."""

    def __init__(self) -> None:
        self._masks: SimpleQueue[bytes | None] = SimpleQueue()
        self._is_closed = False

    def send_mask(self, mask: bytes | None) -> None:
        self._masks.put(mask)

    def wait_for_mask(self) -> bytes | None:
        return None if self._is_closed else self._masks.get()

    def close(self) -> None:
        self._is_closed = True
        self._masks.put(None)
