"""Puts each throughput band's demand to the autoscaling policy, and its answer to the reconciler."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from submeter.control.autoscale import Autoscaler, Band, Load
from submeter.control.reconciler import Reconciler
from submeter.core.catalog import Catalog
from submeter.core.records import Cluster, Model
from submeter.core.status import Demand, State
from submeter.store.demands import DemandStore

_NOTED_EVERY_S = 10


@dataclass
class Scaler:
    catalog: Catalog
    reconciler: Reconciler
    demands: Callable[[], dict[str, Demand]]
    """By cluster, since it was last asked. Idle ones are left out."""
    history: DemandStore
    clock: Callable[[], float]
    _policies: dict[str, Autoscaler] = field(default_factory=dict)
    _tokens: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Those that have arrived since `_began`, which is in this minute."""

    def __post_init__(self) -> None:
        self._began, self._noted = self.clock(), self.clock()
        self.demands()

    async def adjust(self) -> None:
        demands, known, self._policies = self.demands(), self._policies, {}
        for name, demand in demands.items():
            self._tokens[name] += demand.arrived_tokens
        for cluster in self.catalog.all(Cluster):
            if cluster.throughput and (chunk := (model := self.catalog.get(Model, cluster.model)).chunk_tokens_per_s):
                status, demand = self.reconciler.status(cluster), demands.get(cluster.id, Demand(0, 0))
                policy = known.get(cluster.id) or Autoscaler(len(status.replicas))
                band = Band(chunk, *cluster.bounds(model), cluster.throughput.scale_down_s)
                wanted = demand.arrived_tokens, demand.backlog_tokens, cluster.id in demands
                load = Load(*wanted, status.in_service, status.count(State.STARTING))
                self._policies[cluster.id] = policy
                self.reconciler.scale(cluster.id, policy.decide(self.clock(), band, load))

    async def note(self) -> None:
        """Writes this minute's mean so far."""
        now = self.clock()
        if not (ended := now // 60 != self._began // 60) and now - self._noted < _NOTED_EVERY_S:
            return
        rows = [self._row(each, now) for each in self.catalog.all(Cluster) if each.type == "hosting"]
        self._noted = now
        if ended:
            self._began = now
            self._tokens.clear()
        if rows:
            await self.history.put(rows)

    def _row(self, cluster: Cluster, now: float) -> dict[str, Any]:
        replicas = self.reconciler.status(cluster).in_service
        chunk = self.catalog.get(Model, cluster.model).chunk_tokens_per_s
        return {
            "cluster_id": cluster.id,
            "minute": int(self._began // 60),
            "tokens_per_s": max(self._tokens[cluster.id], 0) / max(now - self._began, 1),
            "replicas": replicas,
            "provisioned": chunk and chunk * replicas,
        }
