"""The one way in which records change: drafted, checked, stored, and then in force."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from submeter.control import rules
from submeter.control.draft import Draft, Source
from submeter.core.catalog import Catalog, Change
from submeter.core.errors import Unavailable
from submeter.core.records import Facts, Record, Tenant
from submeter.store.database import uninterrupted
from submeter.store.records import RecordStore


@dataclass
class Registry:
    catalog: Catalog
    store: RecordStore
    describe: Callable[[str, str, str], Awaitable[Facts | None]]
    spread: Callable[[], Awaitable[None]]
    """Waits until the other gateways have what this one has."""
    clock: Callable[[], float]
    observers: list[Callable[[], None]] = field(default_factory=list)
    _writing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def edit[Result](self, actor: str, plan: Callable[[Draft], Result], *, dry_run: bool = False) -> Result:
        """Runs `plan` on a draft and commits all that it did, or nothing. It may be run more than once."""
        facts: dict[Source, Facts | None] = {}
        while True:
            async with self._writing:
                await self.catch_up()
                draft = Draft(self.catalog, facts, self.clock())
                result = plan(draft)
                rules.check(self.catalog, draft.catalog, draft.changes)
                if not draft.unread and (dry_run or not draft.changes):
                    return result
                if not draft.unread and await uninterrupted(self._commit(actor, draft)):
                    break
            for source in draft.unread:  # Outside the lock: a slow hub must not delay the revoking of a key.
                facts[source] = await self.describe(*source)
        await self.spread()
        return result

    async def catch_up(self) -> None:
        """Takes in what other gateways have changed."""
        catalog, known = self.catalog, -1
        while known != catalog.revision:  # An update fits only the revision that it was read for.
            update = await self.store.since(known := catalog.revision)
        if update.revision < known:
            message = "The database has gone back to an earlier state. Restart every gateway."
            logging.getLogger(__name__).error(message)
            raise Unavailable(message, code="store_unavailable")
        changes = [Change(old, None) for name in update.deleted_ids if (old := catalog.with_id(Record, name))]
        self._apply(update.revision, changes + [Change(catalog.with_id(Record, new.id), new) for new in update.records])

    async def _commit(self, actor: str, draft: Draft) -> bool:
        def tenant_id_of(name: str) -> str:
            return (draft.catalog.find(Tenant, name) or self.catalog.get(Tenant, name)).id

        revision = draft.catalog.revision + 1
        if won := await self.store.commit(revision, draft.changes, actor, self.clock(), tenant_id_of):
            self._apply(revision, draft.changes)
        return won

    def _apply(self, revision: int, changes: list[Change]) -> None:
        if revision > self.catalog.revision:
            self.catalog.apply(changes)
            self.catalog.revision = revision
            for observe in self.observers:
                observe()
