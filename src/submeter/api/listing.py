"""Paged lists."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

from fastapi import Depends, Query

from submeter.core.errors import InvalidRequest
from submeter.core.records import Record
from submeter.store.paging import Page


@dataclass(frozen=True)
class Window:
    """With no `limit`, a list of records is whole."""

    limit: int | None
    after: str | None
    search: str

    def of[Kind: Record](
        self,
        records: Iterable[Kind],
        show: Callable[[Kind], dict[str, Any]],
        keep: Callable[[Kind], bool] = lambda _: True,
    ) -> dict[str, Any]:
        """`keep` is for what changes, such as a state: a page goes on after a record that no longer has it."""
        rest = iter(records)
        if self.after and not any(record.id == self.after for record in rest):
            raise InvalidRequest("`after` names nothing in this list. It may be deleted; start again.", param="after")
        matching = filter(keep, (each for each in rest if self.search in f"{each.name}\n{each.owner or ''}".lower()))
        found = list(islice(matching, self.limit and self.limit + 1))
        return {"data": list(map(show, found[: self.limit])), "has_more": len(found) > (self.limit or len(found))}


async def _window(
    limit: Annotated[int | None, Query(ge=1, le=1000)] = None, after: str | None = None, search: str = ""
) -> Window:
    return Window(limit, after, search.lower())


Paged = Annotated[Window, Depends(_window)]


def listed(page: Page, found: list[dict[str, Any]]) -> dict[str, Any]:
    data = found[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > page.limit}
