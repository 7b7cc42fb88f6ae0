"""Gateways, machines, replicas and demand."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query

from submeter.api.listing import Paged
from submeter.api.services import Manager, Operator, Server
from submeter.api.views import all_visible, visible
from submeter.core.errors import NotFound
from submeter.core.fleet import Topic
from submeter.core.records import Cluster
from submeter.core.status import MachineStatus
from submeter.store.demands import KEPT_HOURS

router = APIRouter(prefix="/admin", tags=["fleet"])
_RESOURCES = ("cpus", "gpus", "memory_gb")


@router.get("/gateways")
async def list_gateways(server: Server, _: Operator) -> dict[str, Any]:
    members = sorted(server.fleet.members.items(), key=lambda member: member[1].started_at)
    return {
        "data": [
            {
                "id": name,
                "host": its.host,
                "pid": its.pid,
                "leader": name == server.fleet.leader,
                "started_at": its.started_at,
            }
            for name, its in members
        ]
    }


@router.get("/machines")
async def list_machines(server: Server, _: Operator) -> dict[str, Any]:
    """Those that run replicas, as they stood a few seconds ago."""
    posted = (await server.fleet.notices.read(Topic.MACHINES)).get("", b"[]")
    return {"data": list(map(_show_machine, msgspec.json.decode(posted, type=list[MachineStatus])))}


@router.get("/replicas")
async def list_replicas(
    server: Server, caller: Operator, window: Paged, tenant: str | None = None, cluster: str | None = None
) -> dict[str, Any]:
    """`limit` and `after` go by the clusters that have any, and `last_cluster` is the next `after`."""

    def replicas(owner: Cluster) -> dict[str, Any]:
        status, where = server.status(owner), {"cluster": owner.name, "tenant": owner.tenant, "model": owner.model}
        states = [*((each, each.state) for each in status.replicas), *((each, "draining") for each in status.retiring)]
        rows = [
            {"id": each.id, **where, "state": state, "reason": each.reason, "machine": each.machine}
            for each, state in states
        ]
        return {"id": owner.id, "rows": rows}

    def has_replicas(owner: Cluster) -> bool:
        return bool((status := server.status(owner)).replicas or status.retiring)

    clusters = (each for each in all_visible(server.catalog, caller, Cluster, tenant) if cluster in (None, each.name))
    page = window.of(clusters, replicas, has_replicas)
    last = page["data"][-1]["id"] if page["data"] else None
    return page | {"data": [row for each in page["data"] for row in each["rows"]], "last_cluster": last}


@router.get("/replicas/{replica_id}/log")
async def get_replica_log(replica_id: str, server: Server, _: Operator) -> dict[str, str]:
    """The end of what it has printed, as that stood a few seconds ago."""
    posted = await server.fleet.notices.read(Topic.LOG, replica_id)
    running = (each.id for cluster in server.catalog.all(Cluster) for each in server.status(cluster).replicas)
    if not posted and replica_id not in running:
        raise NotFound(f"There is no replica `{replica_id[:100]}`. GET /admin/replicas lists them.", code="not_found")
    return {"log": posted.get(replica_id, b"").decode()}


@router.get("/clusters/{name}/demand")
async def get_demand(
    name: str,
    server: Server,
    caller: Manager,
    tenant: str | None = None,
    hours: Annotated[int, Query(ge=1, le=KEPT_HOURS)] = 1,
) -> dict[str, Any]:
    """Tokens per second, asked for and provisioned."""
    return {"data": await server.demands.history(visible(server.catalog, caller, Cluster, name, tenant).id, hours)}


def _show_machine(machine: MachineStatus) -> dict[str, Any]:
    whole, free = ({name: getattr(machine, prefix + name) for name in _RESOURCES} for prefix in ("", "free_"))
    return {"name": machine.name, "alive": machine.alive, **whole, "free": free}
