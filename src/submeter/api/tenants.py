"""What a manager runs for their own tenant, and the operator for any: keys, allowance and usage."""

from datetime import date, timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Depends

from submeter.api.listing import Paged
from submeter.api.services import Anyone, Manager, Operator, Server
from submeter.api.views import show, tenant_id_for, tenants_in, visible
from submeter.control.draft import Draft
from submeter.core.errors import Forbidden, InvalidRequest
from submeter.core.fleet import Topic
from submeter.core.records import Key, Tenant, digest, new_secret
from submeter.core.specs import KeySpec
from submeter.core.usage import Day
from submeter.store.reports import usage_by_day, usage_by_model

router = APIRouter(prefix="/admin")


@router.post("/tenants/{tenant}/keys", tags=["keys"])
async def create_key(tenant: str, server: Server, caller: Manager, fields: KeySpec | None = None) -> dict[str, Any]:
    """The answer's `key` is shown only this once."""
    given, secret = (fields or KeySpec()).model_dump(), new_secret()
    expiry = given["expires_at"] = given["expires_at"] or caller.expires_at
    if expiry and expiry.timestamp() <= server.clock():
        raise InvalidRequest(f"{expiry.isoformat()} has passed. Give a later `expires_at`.", param="expires_at")
    if expiry and caller.expires_at and expiry > caller.expires_at:
        raise Forbidden(f"A key cannot outlast yours, which expires at {caller.expires_at}.", param="expires_at")

    def plan(draft: Draft) -> Key:
        return draft.create(
            Key, given, tenant=visible(server.catalog, caller, Tenant, tenant).name, digest=digest(secret)
        )

    return show(server, caller, await server.registry.edit(str(caller), plan)) | {"key": secret}


@router.get("/tenants/{tenant}/keys", tags=["keys"])
async def list_keys(tenant: str, server: Server, caller: Manager) -> dict[str, Any]:
    visible(server.catalog, caller, Tenant, tenant)
    return {"data": [show(server, caller, key) for key in server.catalog.owned(Key, tenant)]}


@router.delete("/tenants/{tenant}/keys/{name}", tags=["keys"])
async def delete_key(tenant: str, name: str, server: Server, caller: Manager) -> dict[str, Any]:
    def plan(draft: Draft) -> Key:
        key = draft.catalog.get(Key, name, visible(server.catalog, caller, Tenant, tenant).name)
        draft.delete(key)
        return key

    return show(server, caller, await server.registry.edit(str(caller), plan)) | {"deleted": True}


@router.get("/tenants/{tenant}/quota", tags=["usage"])
async def get_tenant_quota(tenant: str, server: Server, caller: Manager) -> dict[str, Any]:
    return await server.pipeline.quota.report(visible(server.catalog, caller, Tenant, tenant), server.clock())


@router.delete("/tenants/{tenant}/cache", tags=["cache"])
async def purge_cache(tenant: str, server: Server, caller: Manager) -> dict[str, Any]:
    """Removes the tenant's cached replies and their vectors. Conversations stay."""
    await server.fleet.announce(Topic.PURGE, tenant_id := tenant_id_for(server.catalog, caller, tenant) or "")
    return {"deleted": await server.pipeline.cache.purge(tenant_id)}


async def _since(server: Server, caller: Anyone, since: date | None = None) -> date:
    return since or Day.at(server.clock(), caller.tenant.timezone).ends.date() - timedelta(days=30)


Since = Annotated[date, Depends(_since)]


@router.get("/usage", tags=["usage"])
async def get_usage(
    server: Server, caller: Manager, window: Paged, since: Since, tenant: str | None = None, until: date = date.max
) -> dict[str, Any]:
    """The ledger, summed by the tenant's day, tenant and endpoint. By default, the last 30 days."""
    tenants, paging = tenants_in(server.catalog, caller, tenant, window)
    return {"data": await usage_by_day(server.database, since, until, tenants), **paging}


@router.get("/usage/total", tags=["usage"])
async def get_usage_total(server: Server, _: Operator, since: Since, until: date = date.max) -> dict[str, Any]:
    """Of all tenants, with those that were deleted, summed by day and model."""
    return {"data": await usage_by_model(server.database, since, until)}
