"""Service limits: how many dedicated units a tenant may hold, what a cluster would take, and requests for more."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from submeter.control.draft import Draft
from submeter.core.catalog import Catalog
from submeter.core.errors import Conflict, Forbidden
from submeter.core.fields import plain
from submeter.core.records import Cluster, LimitRequest, Model, Shape, Tenant
from submeter.core.specs import Sizing

HOURS_PER_MONTH = 730


def unit_of(catalog: Catalog, cluster: Cluster) -> tuple[Shape, int]:
    """The shape, and how many units of it one replica takes."""
    sizing = cluster.sizing(catalog.get(Model, cluster.model)) or Sizing()
    return catalog.get(Shape, sizing.shape), sizing.units


def commitment(cluster: Cluster, shape: Shape) -> Decimal:
    return shape.minimum_hours if cluster.type == "hosting" else Decimal(0)


def counted(catalog: Catalog, cluster: Cluster) -> tuple[str, int]:
    """The limit that a cluster counts against, and how much it counts at its largest."""
    shape, units = unit_of(catalog, cluster)
    return shape.limit, cluster.bounds(catalog.get(Model, cluster.model))[1] * units * shape.multiplier


def in_use(catalog: Catalog, tenants: Iterable[str]) -> Counter[tuple[str, str]]:
    """By tenant and limit."""
    used: Counter[tuple[str, str]] = Counter()
    for tenant in tenants:
        for cluster in catalog.owned(Cluster, tenant):
            limit, count = counted(catalog, cluster)
            used[tenant, limit] += count
    return used


def check_limits(before: Catalog, after: Catalog, tenants: set[str | None]) -> None:
    """For those whose clusters changed."""
    had = in_use(before, changed := sorted(filter(None, tenants)))
    for (tenant, limit), needed in in_use(after, changed).items():
        allowed = after.get(Tenant, tenant).limits.get(limit, 0)
        if shortfall := _shortfall(needed, had[tenant, limit], allowed):
            raise Forbidden(
                f"`{tenant}` would hold {needed:,} of `{limit}`, and its limit is {allowed:,}. It needs an increase of "
                f"{shortfall:,}: `submeter limits request {limit} {needed}`.",
                code="service_limit_exceeded",
            )


def report(catalog: Catalog, tenants: list[Tenant]) -> list[dict[str, Any]]:
    used = in_use(catalog, (tenant.name for tenant in tenants))
    names = dict.fromkeys(shape.limit for shape in catalog.all(Shape))
    return [
        {"tenant": tenant.name, "limit": name, "units": tenant.limits.get(name, 0), "used": used[tenant.name, name]}
        for tenant in tenants
        for name in names | tenant.limits
    ]


def estimate(catalog: Catalog, cluster: Cluster, replaced: Cluster | None) -> dict[str, Any]:
    """`replaced` is the cluster as it is now, if this is a new size for it."""
    (shape, units), (_, count) = unit_of(catalog, cluster), counted(catalog, cluster)
    bounds = dict(zip(("min", "max"), cluster.bounds(catalog.get(Model, cluster.model)), strict=True))
    hourly = {end: replicas * units * shape.multiplier * shape.price_per_hour for end, replicas in bounds.items()}
    return {
        "shape": shape.name,
        "product": shape.product or shape.name,
        "units": bounds["max"] * units,
        "limit": shape.limit,
        "counted": count,
        "increase_needed": _increase_for(catalog, cluster, replaced),
        "price_per_hour": {end: plain(price) for end, price in hourly.items()},
        "price_per_month": {end: plain(price * HOURS_PER_MONTH) for end, price in hourly.items()},
        "minimum_charge": plain(commitment(cluster, shape) * shape.price_per_hour),
    }


def _increase_for(catalog: Catalog, cluster: Cluster, replaced: Cluster | None) -> int:
    if not cluster.tenant:
        return 0
    tenant, (limit, count) = catalog.get(Tenant, cluster.tenant), counted(catalog, cluster)
    had = in_use(catalog, [tenant.name])[tenant.name, limit]
    freed = dict([counted(catalog, replaced)]).get(limit, 0) if replaced else 0
    return _shortfall(had - freed + count, had, tenant.limits.get(limit, 0))


def _shortfall(needed: int, had: int, allowed: int) -> int:
    """A tenant that the operator's edits put over its limit keeps what it has."""
    return needed - allowed if needed > max(allowed, had) else 0


def decide(draft: Draft, request: LimitRequest, *, approved: bool, note: str | None) -> LimitRequest:
    """An approval never lowers a limit."""
    if request.state != "pending":
        raise Conflict(f"This request was {request.state} already.")
    if approved:
        tenant = draft.catalog.get(Tenant, request.tenant)
        raised = max(request.units, tenant.limits.get(request.limit, 0))
        draft.update(tenant, {"limits": tenant.limits | {request.limit: raised}})
    return draft.update(request, {}, state="approved" if approved else "declined", note=note)
