"""What the routes are given to work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from submeter.control.fleet import Fleet
from submeter.control.registry import Registry
from submeter.control.tuning.jobs import TuningJobs
from submeter.core.catalog import Catalog
from submeter.core.errors import Forbidden
from submeter.core.records import Cluster
from submeter.core.status import ClusterStatus
from submeter.gateway.access import Access, Caller
from submeter.gateway.call import Call
from submeter.gateway.metrics import Metrics
from submeter.gateway.pipeline import Pipeline
from submeter.jobs.batches.queue import Batches
from submeter.jobs.queries import Queries
from submeter.jobs.uploads import Uploads
from submeter.settings import Settings
from submeter.store.database import Database
from submeter.store.demands import DemandStore


@dataclass(frozen=True)
class Services:
    catalog: Catalog
    access: Access
    pipeline: Pipeline
    uploads: Uploads
    batches: Batches
    queries: Queries
    tuning: TuningJobs
    registry: Registry
    fleet: Fleet
    demands: DemandStore
    database: Database
    metrics: Metrics
    settings: Settings
    clock: Callable[[], float]

    def status(self, cluster: Cluster) -> ClusterStatus:
        return self.pipeline.pools[cluster.id].status


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _anyone(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


Server = Annotated[Services, Depends(_services)]
Anyone = Annotated[Caller, Depends(_anyone)]


async def _counted(server: Server, caller: Anyone) -> Caller:
    server.pipeline.rates.admit(Call(caller, server.clock()))
    return caller


async def _manager(caller: Anyone) -> Caller:
    if caller.role == "user":
        raise Forbidden("This needs a manager's key or the operator's.", code="insufficient_role")
    return caller


async def _operator(caller: Anyone) -> Caller:
    if caller.role != "operator":
        raise Forbidden("This needs the operator's key.", code="insufficient_role")
    return caller


Counted = Annotated[Caller, Depends(_counted)]
"""Anyone, and the request counts against `requests_per_minute`."""
Manager = Annotated[Caller, Depends(_manager)]
Operator = Annotated[Caller, Depends(_operator)]
