"""Lists that go on after an id."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, Select


@dataclass(frozen=True)
class Page:
    limit: int
    after: str | None = None
    newest_first: bool = True

    def of(self, query: Select[*tuple[Any, ...]], key: Column[Any]) -> Select[*tuple[Any, ...]]:
        """It reads one row more than the limit, to tell whether the list goes on."""
        if self.after:
            query = query.where(key < self.after if self.newest_first else key > self.after)
        return query.order_by(key.desc() if self.newest_first else key).limit(self.limit + 1)
