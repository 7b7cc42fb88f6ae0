"""Bounds a JSON document before it is parsed.

Its size in bytes does not: `[],` becomes some 70 bytes of objects, and the parser stalls every stream while it runs.
And a document that the parser can just descend is too deep for whatever writes it out again.
"""

import json
from array import array
from itertools import accumulate

from submeter.core.errors import InvalidRequest, TooLarge

MAX_DEPTH = 100
MAX_PARTS = 250_000
"""Strings, keys, lists and objects."""
MAX_VALUES = 2_000_000
"""With numbers, which cost little and of which a prompt of token ids has many."""
_UNMARKED = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_nesting(data: bytes, max_values: int = MAX_VALUES) -> None:
    """Whether it is valid JSON is left to the parser."""
    if len(data) <= min(MAX_PARTS, max_values) and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    if (encoding := json.detect_encoding(data)) != "utf-8":  # `json.loads` takes UTF-16 and UTF-32 too.
        data = data.decode(encoding, "replace").encode()
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _UNMARKED)
    _at_most(MAX_PARTS, strings := marks.count(b'"') // 2, "strings, keys, lists and objects")
    outside = b"".join(marks.split(b'"')[::2])
    steps = outside.translate(_STEPS, b",")
    _at_most(MAX_PARTS, strings + len(steps) // 2, "strings, keys, lists and objects")
    _at_most(max_values, outside.count(b",") + 1, "values")
    if max(accumulate(array("b", steps)), default=0) > MAX_DEPTH:
        raise InvalidRequest(f"The JSON is nested over {MAX_DEPTH} deep. Flatten it.", code="nested_too_deeply")


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise TooLarge(f"The JSON holds over {limit:,} {what}. Send less.", code="body_too_large")
