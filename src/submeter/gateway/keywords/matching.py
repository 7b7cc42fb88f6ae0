"""Finds keywords as whole words or phrases, in a text that may still be growing."""

import asyncio
import bisect
import json
import re
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, repeat

import numpy as np
import regex
from ahocorasick_rs import BytesAhoCorasick

from submeter.core.keywords import first_words, spellings
from submeter.core.records import Endpoint

# Korean has spaces, but joins its particles to the word before.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(r"(?V1)[[\p{L}\p{Nd}\p{M}]--[\p{Variation_Selector}" + _UNSPACED + "]]")
_ESCAPE = re.compile(r'(\\(?<!\\\\)\\*+(?:u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|[0-9a-f]{4})|[bfnrt"/]))')
_OPEN_ESCAPE = re.compile(r"(?<!\\)\\++(?:u[dD][89abAB][0-9a-fA-F]{2}\\?)?(?:u[0-9a-fA-F]{0,3})?\Z")
_GAP = re.compile(r"(\s{2,}+|[^\S ])")
_CONTEXT = 32
"""Enough released text to tell what stands before a word, even if that is an escape."""
type Locate = Callable[[int], int]
_built: dict[int, asyncio.Future[Keywords | None]] = {}


async def keywords_for(endpoint: Endpoint) -> Keywords | None:
    """Built once for each edit of an endpoint, and freed with it."""
    if not endpoint.keywords:
        return None
    if (key := id(endpoint)) not in _built:
        _built[key] = asyncio.ensure_future(asyncio.to_thread(keywords_of, endpoint.keywords))
        weakref.finalize(endpoint, _built.pop, key)
    return _built[key].result() if _built[key].done() else await asyncio.shield(_built[key])


def keywords_of(listed: str) -> Keywords | None:
    return Keywords(sorted(words)) if (words := spellings(listed)) else None


class Keywords:
    def __init__(self, words: list[str]) -> None:
        self._words, self._longest = words, max(map(len, words))
        self._initials = {word[0] for word in words}
        # The first words of phrases follow the keywords, so that one pass finds both.
        self._automaton = BytesAhoCorasick([word.encode() for word in (*words, *first_words(words))])

    def search(self, text: str, start: int = 0, *, final: bool = True) -> tuple[int, bool]:
        """How much of the text is safe, and whether a keyword is certain to begin there."""
        safe, found = len(text), False
        if not final and "\\" in text and (escape := _OPEN_ESCAPE.search(text)):
            safe = max(escape.start(), start)
        for view, locate in _views(text, safe):
            matches = self._matches(view)
            if matches and max(matches)[0] >= len(self._words) and _GAP.search(view):
                # A phrase may have begun, and any white space in it counts as one space.
                view, locate = _rewrite(view, locate, _GAP, lambda gaps: [" "] * len(gaps))
                matches = self._matches(view)
            for at, certain in self._candidates(view, matches, final) if matches or not final else ():
                if (at := locate(at)) >= start and (at, not certain) < (safe, not found):
                    safe, found = at, certain
        return safe, found

    def _matches(self, text: str) -> list[tuple[int, int, int]]:
        """Each one's pattern, start and end. The library's own search of a str maps every byte back, match or none."""
        matches = self._automaton.find_matches_as_indexes(data := text.encode(), overlapping=True)
        if not matches or text.isascii():
            return matches
        characters = np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)
        patterns, *places = zip(*matches, strict=True)
        return list(zip(patterns, *characters.searchsorted(places).tolist(), strict=True))

    def _candidates(self, text: str, matches: list[tuple[int, int, int]], final: bool) -> Iterator[tuple[int, bool]]:
        for pattern, at, end in matches:
            if pattern < len(self._words) and _breaks(text, at) and _breaks(text, end):
                yield at, final or end < len(text) or not _WORD.match(text[-1])
        for at in () if final else range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self._initials and _breaks(text, at):
                following = bisect.bisect_left(self._words, text[at:])
                if following < len(self._words) and self._words[following].startswith(text[at:]):
                    yield at, False


class Sieve:
    """Passes a text on as it grows, up to the first keyword. It holds back only what could still become one."""

    def __init__(self, keywords: Keywords) -> None:
        self.blocked = False
        self._keywords, self._released, self._held = keywords, "", ""

    def push(self, more: str, *, final: bool = False) -> str:
        if self.blocked or not (more or self._held):
            return ""
        text, start = self._released + self._held + more, len(self._released)
        safe, self.blocked = self._keywords.search(text, start, final=final)
        self._released, self._held = text[max(safe - _CONTEXT, 0) : safe], text[safe:]
        return text[start:safe]


def _views(text: str, settled: int) -> list[tuple[str, Locate]]:
    """The text as it is, and as a JSON string's reader sees it."""
    if "\\" not in text:
        return [(text, int)]
    return [(text, int), _rewrite(text[:settled], int, _ESCAPE, _unescaped)]


def _unescaped(escapes: list[str]) -> list[str]:
    """All in one call of the parser. Any number of backslashes counts as one, for JSON inside JSON."""
    bodies = map(str.lstrip, escapes, repeat("\\"))
    return json.loads('["\\' + '","\\'.join(bodies) + '"]') if escapes else []


def _breaks(text: str, at: int) -> bool:
    return at in (0, len(text)) or not (_WORD.match(text[at - 1]) and _WORD.match(text[at]))


def _rewrite(
    text: str, locate: Locate, pattern: re.Pattern[str], characters: Callable[[list[str]], list[str]]
) -> tuple[str, Locate]:
    """Replaces each match by one character. Also returns the way back from a place in the result to the first text.

    No line here runs once for each match, since a prompt can hold millions.
    """
    parts = pattern.split(text)
    parts[1::2] = characters(matches := parts[1::2])

    @cache
    def steps() -> tuple[list[int], list[int]]:
        return list(accumulate(map(len, parts)))[:-1:2], [0, *accumulate(map(len, matches))]

    def back(at: int) -> int:
        places, lengths = steps()
        before = bisect.bisect_left(places, at)
        return locate(at - before + lengths[before])

    return "".join(parts).encode(errors="replace").decode(), back  # Half a surrogate pair is no character.
