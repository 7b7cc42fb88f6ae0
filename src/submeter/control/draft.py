"""Edits to a private copy of the catalog, each checked as it is made."""

import secrets
from datetime import UTC, datetime
from typing import Any

from submeter.core.catalog import Catalog, Change
from submeter.core.errors import Conflict, InvalidRequest
from submeter.core.fields import validate
from submeter.core.records import BELONGINGS, OPERATOR, Cluster, Endpoint, Facts, Model, Record, Shape, Tenant
from submeter.core.specs import DEFAULT_SHAPE, NOT_OFFERED

MAX_PER_TENANT = 1000
type Source = tuple[str, str, str]
"""A model's engine, kind and source."""


class Draft:
    def __init__(self, catalog: Catalog, facts: dict[Source, Facts | None], now: float) -> None:
        """`facts` holds what was read of model sources. Those still to be read are collected in `unread`."""
        self.catalog = catalog.copy()
        self.changes: list[Change] = []
        self.unread: set[Source] = set()
        self._facts, self._now = facts, now

    def create[Kind: Record](self, kind: type[Kind], fields: dict[str, Any], **added: Any) -> Kind:
        born = datetime.fromtimestamp(self._now + len(self.changes) / 1e6, UTC)  # Lists keep a file's order.
        record = _build(kind, self.placed(kind, fields), {"id": secrets.token_hex(16), "created_at": born, **added})
        if self.catalog.find(kind, record.name, record.owner):
            raise Conflict(f"The {kind.noun} `{record.name}` exists. Update it, or choose another name.", param="name")
        if isinstance(record, Tenant) and record.name == OPERATOR:
            raise Conflict(f"The name `{OPERATOR}` is reserved. Choose another.", param="name")
        if record.owner and len(self.catalog.owned(kind, record.owner)) >= MAX_PER_TENANT:
            raise Conflict(f"A tenant may have {MAX_PER_TENANT:,} {kind.noun}s. Delete one first.")
        check_size(record, fields)
        return self._put(None, record)

    def update[Kind: Record](self, record: Kind, fields: dict[str, Any], **added: Any) -> Kind:
        if fields.get("name", record.name) != record.name:
            raise InvalidRequest(f"A {record.noun} cannot be renamed. Create another.", param="name")
        for fixed in fields.keys() & {"tenant", "type"}:
            if fields[fixed] != getattr(record, fixed, fields[fixed]):
                raise InvalidRequest(f"A {record.noun} keeps its `{fixed}`. Create another.", param=fixed)
        if isinstance(record, Model) and fields.get("engine", record.engine) != record.engine:
            # What the operator offered on the old engine was not meant for this one, unless their file says so.
            filed = added.get("applied", {})
            fields = {name: filed.get(name) for name in NOT_OFFERED.get(fields["engine"], ())} | fields
        kept = {name: value for name, value in record if name not in record.spec.model_fields}
        check_size(changed := _build(type(record), record.written() | fields, kept | added), fields)
        return self._put(record, changed)

    def delete(self, record: Record) -> None:
        if isinstance(record, Shape) and record.name == DEFAULT_SHAPE:
            raise Conflict("The default shape stays. You can change its fields.")
        for kind in BELONGINGS if isinstance(record, Tenant) else ():
            for belonging in self.catalog.owned(kind, record.name):
                self._record(Change(belonging, None))
        self._record(Change(record, None))

    def placed(self, kind: type[Record], fields: dict[str, Any], *, in_file: bool = False) -> dict[str, Any]:
        """An endpoint belongs to whoever its cluster does. A file never means a cluster that a tenant made."""
        if kind is not Endpoint or fields.get("tenant"):
            return fields
        cluster = self.catalog.search(Cluster, fields["cluster"], applied=in_file)
        return fields | {"tenant": cluster.tenant} if cluster and cluster.tenant else fields

    def _put[Kind: Record](self, before: Kind | None, record: Kind) -> Kind:
        if isinstance(record, Model):
            record = record.model_copy(update={"facts": self._facts_for(record, before)})
        if record != before:
            self._record(Change(before, record))
        return record

    def _facts_for(self, model: Model, before: Record | None) -> Facts | None:
        if model.engine != "builtin" and (model.engine, model.kind) != ("vllm", "chat"):
            return None
        source, files = (model.engine, model.kind, model.source), (model.kind, model.source, model.version)
        same = isinstance(before, Model) and (before.kind, before.source, before.version) == files
        facts = (model.facts if same else None) or self._facts.get(source)
        if facts is None and source not in self._facts:
            self.unread.add(source)
        elif facts and model.engine == "builtin" and (model.context_tokens or 0) > facts.context_tokens:
            message = (
                f"`{model.name}` has a context of {facts.context_tokens} tokens. `context_tokens` can only lower it."
            )
            raise InvalidRequest(message, param="context_tokens")
        return facts

    def _record(self, change: Change) -> None:
        self.changes.append(change)
        self.catalog.apply([change])


def check_size(record: Record, given: dict[str, Any]) -> None:
    if not isinstance(record, Cluster):
        return
    if record.type == "fine_tuning" and (record.throughput or record.replicas != 1):
        raise InvalidRequest("A fine-tuning cluster has the model's fixed size. Leave the size out.", param="replicas")
    if record.throughput and given.get("replicas", 1) != 1:
        message = "A cluster has `replicas` or `throughput`. For a fixed size, set `throughput` to null."
        raise InvalidRequest(message, param="replicas")


def _build[Kind: Record](kind: type[Kind], fields: dict[str, Any], added: dict[str, Any]) -> Kind:
    where = f"In the {kind.noun} `{fields['name']}`, " if "name" in fields else f"In a {kind.noun}, "
    return kind(**dict(validate(kind.spec, fields, where)), **added)
