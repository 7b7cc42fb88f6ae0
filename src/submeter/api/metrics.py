"""`/metrics`. Only a caller who may see a tenant is shown its name."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from submeter.api.services import Server, Services
from submeter.api.views import may_see
from submeter.core.errors import Forbidden
from submeter.core.records import OPERATOR, Cluster, Tenant
from submeter.core.status import State
from submeter.gateway.metrics import BOUNDS, SUM, Values

PATH = "/metrics"
_Series = dict[tuple[str, ...], float]


class _Family(NamedTuple):
    type: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()


_FAMILIES = {
    "requests": _Family("counter", "Model calls in the ledger.", ("model", "outcome")),
    "tokens": _Family("counter", "Tokens read, generated, and saved by the cache.", ("model", "kind")),
    "cache_lookups": _Family("counter", "Hits and misses of the response cache.", ("model", "result")),
    "errors": _Family("counter", "Refusals and failures.", ("status", "code")),
    "request_seconds": _Family("histogram", "Duration of live model calls.", ("model", "outcome")),
    "first_token_seconds": _Family("histogram", "Wait for a model's first token, with the queue.", ("model",)),
    "queue_requests": _Family("gauge", "Live requests that are running or waiting.", ("model", "state")),
    "replicas": _Family("gauge", "Replicas. Every gateway reports all of them.", ("model", "state")),
    "workers": _Family("gauge", "Gateway processes that this page covers."),
    "cpu_seconds": _Family("counter", "Processor time of those processes."),
    "memory_bytes": _Family("gauge", "Resident memory of those processes."),
}
router = APIRouter(tags=["probes"])


@router.get(PATH, response_class=Response)
async def get_metrics(request: Request, server: Server) -> Response:
    """For Prometheus. It needs no key; the operator's adds each tenant's series, and a manager's their own."""
    names: dict[str, str] = {}
    if caller := request.scope.get("caller"):
        if caller.role == "user":
            raise Forbidden("Send a manager's key, the operator's, or none.", code="insufficient_role")
        names = {tenant.id: tenant.name for tenant in server.catalog.all(Tenant) if may_see(caller, tenant)}
        names |= {} if caller.owner else {OPERATOR: OPERATOR}
    values = server.metrics.gather(queues(server))
    for cluster in server.catalog.all(Cluster):  # Every worker knows them all, so they are not summed over workers.
        for state in set(State) - {State.STOPPED}:
            values["replicas", _owner_id(server, cluster), cluster.model, state] += server.status(cluster).count(state)
    return Response(await asyncio.to_thread(generate_latest, _Page(values, names)), media_type=CONTENT_TYPE_LATEST)


def queues(server: Services) -> Values:
    levels: Values = defaultdict(float)
    for cluster in server.catalog.all(Cluster):
        queue, key = server.pipeline.pools[cluster.id].queue, (_owner_id(server, cluster), cluster.model)
        levels["queue_requests", *key, "running"] += queue.running
        levels["queue_requests", *key, "waiting"] += queue.waiting
    return levels


def _owner_id(server: Services, cluster: Cluster) -> str:
    return server.catalog.get(Tenant, cluster.tenant).id if cluster.tenant else OPERATOR


@dataclass(frozen=True)
class _Page:
    values: Values
    names: dict[str, str]
    """Of the tenants to show, by id."""

    def collect(self) -> list[Metric]:
        totals: dict[str, _Series] = {name: defaultdict(float) for name in _FAMILIES}
        by_tenant: dict[str, _Series] = defaultdict(dict)
        for (name, tenant_id, *labels), value in sorted(self.values.items()):
            totals[name][*labels] += value
            if tenant_id in self.names:
                by_tenant[name][*labels, self.names[tenant_id]] = value
        return [
            *(_metric(name, _FAMILIES[name], series) for name, series in totals.items()),
            *(_metric(f"tenant_{name}", _FAMILIES[name], series, "tenant") for name, series in by_tenant.items()),
        ]


def _metric(name: str, family: _Family, series: _Series, *more: str) -> Metric:
    name, labels = f"submeter_{name}", (*family.labels, *more)
    if family.type == "histogram":
        histogram = HistogramMetricFamily(name, family.help, labels=labels)
        for key in (key[:-1] for key in series if key[-1] == SUM):
            counts = accumulate(series.get((*key, bound), 0) for bound in BOUNDS)
            histogram.add_metric(key, list(zip(BOUNDS, counts, strict=True)), series[*key, SUM])
        return histogram
    kind = CounterMetricFamily if family.type == "counter" else GaugeMetricFamily
    metric: CounterMetricFamily | GaugeMetricFamily = kind(name, family.help, labels=labels)
    for key, value in series.items():
        metric.add_metric(key, value)
    return metric
