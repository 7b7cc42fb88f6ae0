"""What each caller may see of the records, and write in them."""

import heapq
from collections.abc import Iterable
from functools import partial
from typing import Any

from submeter.api.listing import Window
from submeter.api.services import Services
from submeter.control.limits import unit_of
from submeter.core.catalog import Catalog, missing
from submeter.core.errors import Forbidden
from submeter.core.records import OPERATOR, Cluster, Endpoint, Model, Record, Shape, Tenant
from submeter.core.status import State
from submeter.gateway.access import Caller

_PUBLIC_OF_MODELS = {"id", "name", "engine", "hosting", "fine_tuning", "chunk_tokens_per_s", "matryoshka"}
_FALLBACK_NOTICE = "A replica uses a slower fallback. The operator can see why."


def show(server: Services, caller: Caller, record: Record) -> dict[str, Any]:
    shown = record.model_dump(mode="json", exclude={"applied", "digest", "facts", "file_id", "base_source"})
    if isinstance(record, Model):
        shown |= {"revision": record.revision}
        return {name: shown[name] for name in shown if not caller.owner or name in _PUBLIC_OF_MODELS} | record.summary()
    if isinstance(record, Cluster):
        status, (shape, units) = server.status(record), unit_of(server.catalog, record)
        # The reason for a failure may name paths and servers.
        hidden = caller.owner and status.count(State.FAILED) + status.count(State.LOST)
        reason = "A replica has failed. The operator can see why." if hidden else status.reason
        for address in status.ready if caller.owner else ():
            if address.fallback_reason:  # It may quote a compiler.
                reason = reason.replace(address.fallback_reason, _FALLBACK_NOTICE)
        size = {"replicas": len(status.replicas), "ready_replicas": status.count(State.READY)}
        size["draining_replicas"] = status.draining
        held = {"shape": shape.name, "units": units * len(status.replicas)} if record.tenant else {}
        return shown | size | held | {"state": status.state, "reason": reason}
    if isinstance(record, Endpoint):
        return shown | {"model": record.model or server.catalog.cluster_of(record).model}
    return shown


def listing(server: Services, caller: Caller, window: Window, records: Iterable[Record]) -> dict[str, Any]:
    return window.of(records, partial(show, server, caller))


def all_visible[Kind: Record](
    catalog: Catalog, caller: Caller, kind: type[Kind], tenant: str | None = None
) -> list[Kind]:
    owner = _owner_meant(caller, kind, tenant)
    records = catalog.owned(kind, owner) if owner else catalog.all(kind)
    return [record for record in records if may_see(caller, record)] if caller.owner else records


def may_see(caller: Caller, record: Record) -> bool:
    if isinstance(record, Tenant):
        return caller.owner in (None, record.name)
    return caller.owner in (None, record.owner) or isinstance(record, Model | Shape)


def visible[Kind: Record](
    catalog: Catalog, caller: Caller, kind: type[Kind], name: str, tenant: str | None = None
) -> Kind:
    """What a caller may not see gets the same answer as what does not exist."""
    owner = _owner_meant(caller, kind, tenant)
    record = catalog.find(kind, name, owner) if owner else catalog.search(kind, name)
    if not (record and may_see(caller, record)):
        raise missing(kind, name)
    return record


def as_written_by(caller: Caller, fields: dict[str, Any]) -> dict[str, Any]:
    """A manager writes for their own tenant."""
    if not caller.owner:
        return fields
    if fields.get("tenant") not in (None, caller.owner):
        raise Forbidden("A manager runs only their own tenant. Leave `tenant` out.", param="tenant")
    for name in ("shared", "concurrency"):
        if name in fields and fields[name] is not False:
            raise Forbidden(f"Only the operator can set `{name}`.", code="insufficient_role", param=name)
    return fields | {"tenant": caller.owner}


def tenant_id_for(catalog: Catalog, caller: Caller, name: str | None) -> str | None:
    """Whose usage is meant. None is everyone's, which only the operator gets."""
    if (name := name or caller.owner) == caller.tenant.name:
        return caller.tenant.id
    return visible(catalog, caller, Tenant, name).id if name else None


def tenants_in(
    catalog: Catalog, caller: Caller, name: str | None, window: Window
) -> tuple[list[str] | None, dict[str, Any]]:
    """The ids of the tenants that a report covers, and what tells the caller how to go on.

    The operator's report comes in pages of today's tenants, by name, or else whole, with those that were deleted.
    """
    if tenant_id := tenant_id_for(catalog, caller, name):
        return [tenant_id], {}
    if not window.limit:
        return None, {}
    ids = {tenant.name: tenant.id for tenant in catalog.all(Tenant)} | {OPERATOR: OPERATOR}
    names = heapq.nsmallest(window.limit + 1, (name for name in ids if name > (window.after or "")))
    page = names[: window.limit]
    return [ids[name] for name in page], {"has_more": names != page, "last_tenant": page[-1] if page else None}


def _owner_meant(caller: Caller, kind: type[Record], tenant: str | None) -> str | None:
    return None if kind in (Tenant, Model, Shape) else tenant or caller.owner
