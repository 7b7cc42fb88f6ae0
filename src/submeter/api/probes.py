"""What load balancers ask. None of it needs a key, so none of it names a tenant."""

from fastapi import APIRouter

from submeter.api.services import Server
from submeter.core.errors import Unavailable
from submeter.core.records import Cluster, Model
from submeter.core.status import State

router = APIRouter(tags=["probes"])


@router.get("/health")
async def health() -> dict[str, str]:
    """The process lives."""
    return {"status": "ok"}


@router.get("/ready")
async def ready(server: Server, models: bool = True) -> dict[str, str]:
    """Every cluster that should have a replica can answer. With `models=false`, only this gateway is judged."""
    if not models:
        return {"status": "ready"}
    catalog = server.catalog
    clusters = [cluster for cluster in catalog.all(Cluster) if cluster.bounds(catalog.get(Model, cluster.model))[0]]
    # One that waits for room is its tenant's affair, and no reason to send everyone's requests elsewhere.
    if count := sum(server.status(cluster).state not in (State.READY, State.WAITING) for cluster in clusters):
        message = f"{count} of {len(clusters)} clusters cannot answer. `submeter clusters` gives the reasons."
        raise Unavailable(message, code="not_ready", retry_after_s=1)
    return {"status": "ready"}
