"""Every record, in memory, so that a request reads none from the database."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from submeter.core.errors import Conflict, NotFound
from submeter.core.records import KINDS, Cluster, Endpoint, Key, Record


@dataclass(frozen=True)
class Change:
    before: Record | None
    after: Record | None

    @property
    def record(self) -> Record:
        record = self.after or self.before
        assert record is not None
        return record

    def describe(self) -> dict[str, Any]:
        """What was done, with each changed field's old and new value."""
        old, new = (record.written() if record else {} for record in (self.before, self.after))
        return {
            "action": "delete" if not self.after else "update" if self.before else "create",
            "kind": self.record.noun,
            "name": self.record.name,
            "tenant": self.record.owner,
            "fields": {name: [old.get(name), value] for name, value in new.items() if value != old.get(name)},
        }


class Catalog:
    def __init__(self) -> None:
        self.revision = 0
        self._records: dict[type[Record], dict[tuple[str | None, str], Any]] = {kind: {} for kind in KINDS.values()}
        self._keys: dict[str, Key] = {}
        self._ids: dict[str, Record] = {}
        self._owned: dict[tuple[type[Record], str | None], dict[str, Any]] = {}
        """The inner dictionaries are replaced and never changed, so that copies can share them."""

    def find[Kind: Record](self, kind: type[Kind], name: str, owner: str | None = None) -> Kind | None:
        return self._records[kind].get((owner, name))

    def get[Kind: Record](self, kind: type[Kind], name: str, owner: str | None = None) -> Kind:
        if record := self.find(kind, name, owner):
            return record
        raise missing(kind, name)

    def all[Kind: Record](self, kind: type[Kind]) -> list[Kind]:
        return list(self._records[kind].values())

    def owned[Kind: Record](self, kind: type[Kind], owner: str | None) -> list[Kind]:
        return list(self._owned.get((kind, owner), {}).values())

    def search[Kind: Record](self, kind: type[Kind], name: str, *, applied: bool = False) -> Kind | None:
        """What the operator means by a name alone: its own record, or else the only one that a tenant has."""
        if own := self.find(kind, name):
            return own
        found: list[Kind] = [record for (_, other), record in self._records[kind].items() if other == name]
        found = [record for record in found if record.applied is not None or not applied]
        if len(found) > 1:
            raise Conflict(
                f"Several tenants have the {kind.noun} `{name}`. Give the `tenant`, or use its key.", param="tenant"
            )
        return found[0] if found else None

    def endpoint_for(self, tenant: str | None, name: str) -> Endpoint | None:
        """A tenant's own comes before a shared one."""
        endpoint = self.find(Endpoint, name, tenant) or self.find(Endpoint, name)
        return endpoint if endpoint and (endpoint.shared or endpoint.tenant == tenant) else None

    def cluster_of(self, endpoint: Endpoint) -> Cluster:
        return self.get(Cluster, endpoint.cluster, endpoint.tenant)

    def with_id[Kind: Record](self, kind: type[Kind], record_id: str) -> Kind | None:
        return record if isinstance(record := self._ids.get(record_id), kind) else None

    def key_with(self, digest: str) -> Key | None:
        return self._keys.get(digest)

    def apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            record = change.record
            own = self._owned[type(record), record.owner] = self._owned.get((type(record), record.owner), {}).copy()
            if change.after:
                own[record.name] = record
                self._records[type(record)][record.owner, record.name] = self._ids[record.id] = record
            else:
                del self._records[type(record)][record.owner, record.name], self._ids[record.id], own[record.name]
            if isinstance(change.before, Key):
                del self._keys[change.before.digest]
            if isinstance(change.after, Key):
                self._keys[change.after.digest] = change.after

    def copy(self) -> Self:
        twin = type(self)()
        twin.revision, twin._keys, twin._ids = self.revision, self._keys.copy(), self._ids.copy()
        twin._records = {kind: records.copy() for kind, records in self._records.items()}
        twin._owned = self._owned.copy()
        return twin


def missing(kind: type[Record], name: str) -> NotFound:
    command = f"submeter {kind.noun}s list" + " TENANT" * (kind is Key)
    return NotFound(f"There is no {kind.noun} `{name}`. `{command}` shows them.", code="not_found")
