"""Finds the column that a name means."""

from collections.abc import Iterable

from submeter.core.errors import InvalidRequest
from submeter.tables.dataset import fold

MAX_LISTED = 50


def shown(text: str) -> str:
    """Users' text, cut to fit in a message."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


class Columns:
    """Each is folded once, since a query may name a thousand of them a hundred thousand times."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._folded: dict[str, list[str]] = {}
        for name in self._names:
            self._folded.setdefault(fold(name), []).append(name)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._folded

    def resolve(self, name: str, hint: str = "") -> str:
        if name in self._names:
            return name
        columns, matches = self._names, self._folded.get(fold(name), [])
        if len(matches) == 1:
            return matches[0]
        listed = ", ".join(map(shown, (matches or list(columns))[:MAX_LISTED]))
        if matches:
            raise InvalidRequest(f"{shown(name)} could mean any of {listed}. Spell it exactly.", param="query")
        more = f" and {len(columns) - MAX_LISTED} more" if len(columns) > MAX_LISTED else ""
        known = f"The columns are {listed}{more}." if columns else "Add a GIVEN clause that supplies it."
        raise InvalidRequest(f"There is no column {shown(name)}. {known} {hint}".strip(), param="query")
