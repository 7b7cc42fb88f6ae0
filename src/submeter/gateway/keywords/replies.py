"""Ends a choice before its first keyword, in whichever of its fields that comes."""

import codecs
from collections import defaultdict, deque

from submeter.core.replies import CALL_TEXTS, Piece
from submeter.core.requests import Object
from submeter.gateway.keywords.matching import Keywords, Sieve

FILTERED = "content_filter"
_Field = str | tuple[int, str, str]
"""Of a piece, or of one of its tool calls."""


class ChoiceFilter:
    def __init__(self, keywords: Keywords) -> None:
        self.blocked = False
        self._keywords = keywords
        self._sieves: dict[_Field, Sieve] = defaultdict(lambda: Sieve(keywords))
        self._scored: _ScoredTokens | None = None

    def push(self, piece: Piece) -> Piece:
        final = bool(piece.finish_reason)
        passed = Piece(piece.index, finish_reason=piece.finish_reason, stop=piece.stop, tool_calls=[])
        for field in ("reasoning", "refusal", "text"):
            if (more := getattr(piece, field)) or field in self._sieves:
                setattr(passed, field, self._sift(field, more, final))
        for call in piece.tool_calls:
            for kind in CALL_TEXTS.keys() & call.keys():
                call = call | {kind: self._sift_call(call["index"], kind, call[kind] or {})}
            passed.tool_calls.append(call)
        for key in self._sieves if final else ():
            if isinstance(key, tuple) and (rest := self._sift(key, "", True)):
                passed.tool_calls.append({"index": key[0], key[1]: {key[2]: rest}})
        if piece.logprobs is not None or self._scored:
            self._scored = self._scored or _ScoredTokens(self._keywords)
            passed.logprobs = self._scored.push(piece.logprobs or [], final)
            self.blocked |= self._scored.sieve.blocked
        if self.blocked:
            passed.finish_reason = FILTERED
        return passed

    def _sift_call(self, index: int, kind: str, body: Object) -> Object:
        """A name is over once the call's text begins."""
        text = CALL_TEXTS[kind]
        name = self._sift((index, kind, "name"), body.get("name") or "", bool(body.get(text)))
        return ({"name": name} if name else {}) | {text: self._sift((index, kind, text), body.get(text) or "", False)}

    def _sift(self, field: _Field, more: str, final: bool) -> str:
        if self.blocked:
            return ""
        passed = self._sieves[field].push(more, final=final)
        self.blocked = self._sieves[field].blocked
        return passed


class _ScoredTokens:
    """Log probabilities spell the reply again, and its stop string too. An entry passes once all its text has."""

    def __init__(self, keywords: Keywords) -> None:
        self.sieve, self._keywords = Sieve(keywords), keywords
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held: deque[tuple[int, Object]] = deque()
        self._seen = self._passed = 0

    def push(self, entries: list[Object], final: bool) -> list[Object]:
        text = ""
        for entry in entries:
            text += self._decoder.decode(bytes(entry.get("bytes") or entry["token"].encode()))
            unfinished = bool(self._decoder.getstate()[0])
            others = [other for other in entry["top_logprobs"] if not self._keywords.search(other["token"])[1]]
            self._held.append((self._seen + len(text) + unfinished, entry | {"top_logprobs": others}))
        self._seen += len(text)
        self._passed += len(self.sieve.push(text, final=final)) + (final and not self.sieve.blocked)
        return [self._held.popleft()[1] for end, _ in list(self._held) if end <= self._passed]
