"""An endpoint's keyword list, as people paste it."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator, Field

MAX_ENTRIES = 20_000
MAX_NESTED = 16


def spellings(listed: str) -> set[str]:
    """Each keyword, however its accents and apostrophes are encoded."""
    entries = (" ".join(entry.split()) for entry in _entries(listed))
    words = {re.sub(r"^[\"'\u201c\u2018] ?(.+?) ?[\"'\u201d\u2019]$", r"\1", entry) for entry in entries} - {""}
    words |= {word.replace(*marks) for word in words for marks in ("'\u2019", "\u2019'")}
    return words | {unicodedata.normalize(form, word) for word in words for form in ("NFC", "NFD")}


def first_words(words: Iterable[str]) -> set[str]:
    """Of the phrases among them."""
    return {word.partition(" ")[0] for word in words if " " in word}


def _entries(listed: str) -> list[str]:
    return re.findall(r"[^,;\uff0c\uff1b\u3001\t\r\n\ufeff]+", listed)


@lru_cache(maxsize=8)  # An edit validates its record more than once.
def _quick_to_search(listed: str) -> str:
    """Building the matcher holds up the whole server, and a search stops at every word that ends at one place."""
    if len(_entries(listed)) > MAX_ENTRIES:
        raise ValueError(f"has over {MAX_ENTRIES:,} entries")
    words = spellings(listed)
    nested: list[str] = []
    for backwards in sorted(word[::-1] for word in words | first_words(words)):
        nested = [*filter(backwards.startswith, nested), backwards]
        if len(nested) > MAX_NESTED:
            raise ValueError(f"has over {MAX_NESTED} entries that are endings of {backwards[::-1][-40:]!r}")
    return listed


KeywordList = Annotated[str, Field(max_length=500_000), AfterValidator(_quick_to_search)]
