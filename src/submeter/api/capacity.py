"""Service limits, requests to raise them, estimates and bills."""

import io
import secrets
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Query, Response
from fastapi.responses import JSONResponse

from submeter.api.listing import Paged
from submeter.api.services import Anyone, Manager, Operator, Server
from submeter.api.views import all_visible, as_written_by, show, tenants_in, visible
from submeter.control import bills, limits, rules
from submeter.control.draft import Draft, check_size
from submeter.core.errors import InvalidRequest
from submeter.core.fields import MONTH, Name, Text
from submeter.core.fleet import Topic
from submeter.core.records import Cluster, LimitRequest, Shape, Tenant
from submeter.core.specs import ClusterSpec, Increase
from submeter.core.usage import Day
from submeter.tables import write_csv

router = APIRouter(prefix="/admin", tags=["capacity"])


class Proposal(ClusterSpec):
    name: Name = "estimate"


async def _month(server: Server, caller: Anyone, month: Annotated[str | None, Query(pattern=MONTH)] = None) -> str:
    return month or Day.at(server.clock(), caller.tenant.timezone).date[:7]


Month = Annotated[str, Depends(_month)]


@router.get("/limits")
async def list_limits(server: Server, caller: Manager, window: Paged, tenant: str | None = None) -> dict[str, Any]:
    """Each limit, and how much of it is used."""
    catalog = server.catalog
    ids, paging = tenants_in(catalog, caller, tenant, window)
    tenants = catalog.all(Tenant) if ids is None else [each for name in ids if (each := catalog.with_id(Tenant, name))]
    return {"data": limits.report(catalog, tenants), **paging}


@router.post("/tenants/{tenant}/limit-requests")
async def request_limit(tenant: str, fields: Increase, server: Server, caller: Manager) -> dict[str, Any]:
    def plan(draft: Draft) -> LimitRequest:
        owner = visible(draft.catalog, caller, Tenant, tenant)
        if fields.limit not in (names := {shape.limit for shape in draft.catalog.all(Shape)}):
            raise InvalidRequest(
                f"No shape counts against that limit. Use {' or '.join(sorted(names))}.", param="limit"
            )
        if fields.units <= (allowed := owner.limits.get(fields.limit, 0)):
            message = f"`{owner.name}` may hold {allowed:,} of `{fields.limit}` already. Ask for the new total."
            raise InvalidRequest(message, param="units")
        named = {"name": f"request-{secrets.token_hex(4)}", **fields.model_dump()}
        return draft.create(LimitRequest, named, tenant=owner.name)

    return show(server, caller, await server.registry.edit(str(caller), plan))


@router.get("/limit-requests")
async def list_limit_requests(
    server: Server,
    caller: Manager,
    window: Paged,
    state: Literal["pending", "approved", "declined"] | None = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    requests = all_visible(server.catalog, caller, LimitRequest, tenant)
    return window.of(requests, partial(show, server, caller), lambda each: state in (None, each.state))


@router.post("/limit-requests/{name}/{verdict}")
async def decide_limit_request(
    name: str,
    verdict: Literal["approve", "decline"],
    server: Server,
    caller: Operator,
    note: Annotated[Text | None, Body(embed=True)] = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    def plan(draft: Draft) -> LimitRequest:
        request = visible(draft.catalog, caller, LimitRequest, name, tenant)
        return limits.decide(draft, request, approved=verdict == "approve", note=note)

    return show(server, caller, await server.registry.edit(str(caller), plan))


@router.delete("/limit-requests/{name}")
async def delete_limit_request(name: str, server: Server, caller: Manager, tenant: str | None = None) -> dict[str, Any]:
    def plan(draft: Draft) -> dict[str, Any]:
        draft.delete(request := visible(draft.catalog, caller, LimitRequest, name, tenant))
        return show(server, caller, request) | {"deleted": True}

    return await server.registry.edit(str(caller), plan)


@router.post("/estimate")
async def estimate_cluster(fields: Proposal, server: Server, caller: Manager) -> dict[str, Any]:
    """The units and price of a cluster, without creating it. With the `name` of one that exists, of resizing it."""
    given: dict[str, Any] = {"name": fields.name} | as_written_by(caller, fields.model_dump(exclude_unset=True))
    cluster = Cluster(id="", created_at=datetime.now(UTC), **given)
    check_size(cluster, given)
    rules.check_proposal(server.catalog, cluster)
    replaced = server.catalog.find(Cluster, cluster.name, cluster.tenant) if "name" in fields.model_fields_set else None
    return limits.estimate(server.catalog, cluster, replaced)


@router.get("/bill")
async def get_bill(
    server: Server,
    caller: Manager,
    window: Paged,
    month: Month,
    tenant: str | None = None,
    format: Literal["json", "csv"] = "json",
) -> Response:
    """A month runs by each tenant's own calendar. Amounts are decimal strings."""
    tenants, paging = tenants_in(server.catalog, caller, tenant, window)
    await server.fleet.announce(Topic.BILL, tenants[0] if tenants and len(tenants) == 1 else "")
    bill = await bills.bill(server.database, month, tenants)
    if format == "json":
        return JSONResponse(bill | paging)
    write_csv((list(line.values()) for line in bill["data"]), bills.Line._fields, text := io.StringIO())
    return Response(text.getvalue(), media_type="text/csv")


@router.get("/bill/total")
async def get_bill_total(server: Server, _: Operator, month: Month) -> dict[str, str]:
    """What the bills of all tenants come to, with those that were deleted."""
    await server.fleet.announce(Topic.BILL, "")
    return await bills.overall(server.database, month)
