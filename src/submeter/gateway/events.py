"""Splits a stream of server-sent events, however its bytes arrive."""

from submeter.core.errors import ReplicaFailed
from submeter.core.requests import MAX_BODY_BYTES


class EventReader:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that `received` completes."""
        *lines, rest = received.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        if len(self._line) > MAX_BODY_BYTES:
            raise ReplicaFailed("The model's server sent an endless line. Tell the operator.")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif self._data and not line.strip():
                events.append(b"\n".join(self._data))
                self._data = []
        return [event for event in events if event]
