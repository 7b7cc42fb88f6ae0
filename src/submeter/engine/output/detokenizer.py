"""Decodes a completion's bytes incrementally, and finds its stop strings."""

import codecs


class IncrementalDetokenizer:
    """Buffers an incomplete character, and any text that could still become a stop string."""

    def __init__(self, stop_strings: list[str]) -> None:
        self.stop_strings = stop_strings
        self.matched_stop: str | None = None
        self.text_after_stop = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._buffer = ""

    def decode_bytes(self, data: bytes) -> str:
        """Returns the text that is now safe to send."""
        text, stops = self._buffer + self._decoder.decode(data), self.stop_strings
        if not stops:
            self._buffer = ""
            return text
        # The stop string that ends first wins, so the result does not depend on the token boundaries.
        if matches := [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.matched_stop, self.text_after_stop, self._buffer = text[start:end], text[end:], ""
            return text[:start]
        partial_starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops))
        safe_length = next(partial_starts, len(text))
        self._buffer = text[safe_length:]
        return text[:safe_length]

    def flush_text(self) -> str:
        """Returns the buffered text. A character that the token limit truncated is dropped."""
        text, self._buffer = self._buffer, ""
        return text
