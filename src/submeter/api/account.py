"""What any key may ask about itself: its models and its allowance."""

from typing import Any

from fastapi import APIRouter

from submeter.api.services import Anyone, Server, Services
from submeter.core.records import OPERATOR
from submeter.gateway.access import Route

router = APIRouter(prefix="/v1", tags=["v1"])


@router.get("/models")
async def list_models(server: Server, caller: Anyone) -> dict[str, Any]:
    """The endpoints that this key may call."""
    return {"object": "list", "data": [_describe(server, route) for route in server.access.routes(caller)]}


@router.get("/models/{name:path}")
async def get_model(name: str, server: Server, caller: Anyone) -> dict[str, Any]:
    return _describe(server, server.access.route(caller, name))


@router.get("/quota")
async def get_quota(server: Server, caller: Anyone) -> dict[str, Any]:
    """Today's allowance on shared endpoints."""
    return await server.pipeline.quota.report(caller.tenant, server.clock())


def _describe(server: Services, route: Route) -> dict[str, Any]:
    status, summary = server.status(route.cluster), route.model.summary()
    held = [address.context_tokens for address in status.ready if address.context_tokens]
    return {
        "id": route.endpoint.name,
        "object": "model",
        "created": int(route.endpoint.created_at.timestamp()),
        "owned_by": route.endpoint.tenant or OPERATOR,
        "model": route.model.name,
        **({"custom_model": route.custom.name} if route.custom else {}),
        **summary,
        "context_tokens": min(held, default=summary["context_tokens"]),
        **({"max_inputs": route.endpoint.max_inputs} if route.model.kind == "embedding" else {}),
        "precision": ", ".join(sorted({address.precision for address in status.ready} - {""})) or None,
        "ready_replicas": len(status.ready),
        "shared": route.endpoint.shared,
        "state": status.state,
    }
