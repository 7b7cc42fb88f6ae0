"""`/admin/{tenants,shapes,models,clusters,endpoints}`: the same five routes for each kind of record."""

import asyncio
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, Body
from pydantic import BaseModel, SkipValidation, create_model

from submeter.api.listing import Paged
from submeter.api.services import Manager, Operator, Server
from submeter.api.views import all_visible, as_written_by, listing, show, visible
from submeter.control.config import apply_config
from submeter.control.draft import Draft
from submeter.core.documents import read_sections
from submeter.core.errors import Forbidden, InvalidRequest
from submeter.core.records import CONFIGURED, Cluster, Endpoint, Model, Record
from submeter.core.specs import Spec


@cache
def build_router() -> APIRouter:
    """Its routes hold nothing of a server's, so all the servers of a process can share them."""
    router = APIRouter(prefix="/admin")
    for kind in CONFIGURED:
        _add_routes(router, kind)

    @router.post("/apply", tags=["config"])
    async def apply(
        config: Annotated[dict[str, Any], SkipValidation, Body()],
        server: Server,
        caller: Operator,
        dry_run: bool = False,
        prune: bool = False,
    ) -> dict[str, Any]:
        """Applies a config, all of it or none, and lists the changes. A body that is not JSON is read as YAML."""
        sections: object = config
        if isinstance(sections, bytes):
            sections = await asyncio.to_thread(read_sections, sections, "The config")
        if not isinstance(sections, dict):
            raise InvalidRequest("Send an object with sections such as `models` and `tenants`.")

        def plan(draft: Draft) -> list[dict[str, Any]]:
            return apply_config(draft, sections, prune=prune)

        return {"data": await server.registry.edit(str(caller), plan, dry_run=dry_run)}

    return router


def _add_routes(router: APIRouter, kind: type[Record]) -> None:
    many = f"/{kind.noun}s"
    one = many + ("/{name:path}" if kind in (Model, Endpoint) else "/{name}")
    spec: Any = kind.spec
    patch: Any = _patch_of(kind.spec)
    writer: Any = Manager if kind in (Cluster, Endpoint) else Operator

    async def create(fields: spec, server: Server, caller: writer) -> dict[str, Any]:
        given = as_written_by(caller, fields.model_dump(exclude_unset=True))
        return show(server, caller, await server.registry.edit(str(caller), lambda draft: draft.create(kind, given)))

    async def list_all(server: Server, caller: Manager, window: Paged, tenant: str | None = None) -> dict[str, Any]:
        return listing(server, caller, window, all_visible(server.catalog, caller, kind, tenant))

    async def get(name: str, server: Server, caller: Manager, tenant: str | None = None) -> dict[str, Any]:
        return show(server, caller, visible(server.catalog, caller, kind, name, tenant))

    async def update(
        name: str, fields: patch, server: Server, caller: writer, tenant: str | None = None
    ) -> dict[str, Any]:
        given = as_written_by(caller, fields.model_dump(exclude_unset=True))

        def plan(draft: Draft) -> Record:
            return draft.update(visible(draft.catalog, caller, kind, name, tenant or given.get("tenant")), given)

        return show(server, caller, await server.registry.edit(str(caller), plan))

    async def delete(name: str, server: Server, caller: writer, tenant: str | None = None) -> dict[str, Any]:
        def plan(draft: Draft) -> dict[str, Any]:
            record = visible(draft.catalog, caller, kind, name, tenant)
            if caller.owner and record.applied is not None:
                raise Forbidden("The operator's config file names this, and would bring it back. Ask them.")
            draft.delete(record)
            return show(server, caller, record) | {"deleted": True}

        return await server.registry.edit(str(caller), plan)

    tags: list[Any] = [f"{kind.noun}s"]
    router.post(many, name=f"create {kind.noun}", tags=tags)(create)
    router.get(many, name=f"list {kind.noun}s", tags=tags)(list_all)
    router.get(one, name=f"get {kind.noun}", tags=tags)(get)
    router.patch(one, name=f"update {kind.noun}", tags=tags)(update)
    router.delete(one, name=f"delete {kind.noun}", tags=tags)(delete)


def _patch_of(spec: type[Spec]) -> type[BaseModel]:
    """The same fields, none of them required."""
    fields: dict[str, Any] = {
        name: (Annotated[field.annotation, field], None) for name, field in spec.model_fields.items()
    }
    return create_model(spec.__name__.replace("Spec", "Patch"), __config__=spec.model_config, **fields)
