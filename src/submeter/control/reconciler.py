"""Makes the replicas that run match the clusters in the catalog, and publishes what it sees."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial

from submeter.control.limits import unit_of
from submeter.control.replica import Duty, Replica, Surroundings
from submeter.core.catalog import Catalog
from submeter.core.records import Cluster, Model
from submeter.core.resources import Need
from submeter.core.status import ClusterStatus, Pulse, ReplicaStatus, State
from submeter.runtime.gpus.resources import GpuLease, LeasePhase
from submeter.runtime.interface import Berth, Runtime

LAG_S = 1.25


class Reconciler:
    def __init__(
        self,
        catalog: Catalog,
        runtime: Runtime,
        observers: Sequence[Callable[[Cluster, ClusterStatus], None]],
        inherited: Mapping[str, ClusterStatus],
        traffic: Callable[[str], Pulse],
        lag_s: Callable[[], float] = lambda: LAG_S,
    ) -> None:
        """`inherited` is what the last leader published, by cluster id. The first `reconcile` adopts it.

        `traffic` sums up all gateways' calls to the address with this id. `lag_s` is how long it takes for every
        gateway to learn that a replica is retired, and for its last call to show in `traffic`.
        """
        self._catalog, self._observers, self._inherited = catalog, observers, dict(inherited)
        self._around = Surroundings(runtime, traffic, lag_s)
        self._clusters: dict[str, Cluster] = {}
        self._replicas: dict[str, list[Replica]] = {}
        self._scaled: dict[str, int] = {}
        self._draining: dict[Replica, str] = {}
        """With the id of its cluster."""
        self._living: set[Replica] = set()
        self._changed: set[str] = set()
        self._closed = False

    def status(self, cluster: Cluster) -> ClusterStatus:
        return self._status(cluster.id)

    def statuses(self) -> dict[str, ClusterStatus]:
        """All that the next leader must inherit, which includes deleted clusters while they drain."""
        return self._inherited | {each: self._status(each) for each in (*self._replicas, *self._draining.values())}

    def names(self) -> set[str]:
        """Of the berths that are in use."""
        inherited = (each for status in self._inherited.values() for each in (*status.replicas, *status.retiring))
        return {status.id for status in (*inherited, *(replica.status for replica in self._living))}

    def logs(self) -> dict[str, str]:
        """By replica id."""
        return {replica.status.id: replica.log for replica in self._living if replica.berth or replica.log}

    def place(self, cluster_id: str) -> Berth | None:
        """A fine-tuning cluster's share of a machine, once it has one."""
        return next((replica.berth for replica in self._replicas.get(cluster_id, ()) if replica.ready), None)

    def reconcile(self) -> None:
        wanted = {cluster.id: cluster for cluster in self._catalog.all(Cluster)}
        while self._inherited:
            cluster_id, status = self._inherited.popitem()
            self._inherit(cluster_id, wanted.get(cluster_id), status)
        for gone in self._clusters.keys() - wanted.keys():
            cluster = self._clusters[gone].model_copy(update={"throughput": None})
            for replica in self._replicas.pop(gone):
                self._retire(gone, cluster, replica)
            self._publish(cluster)
        self._clusters = wanted
        self._scaled = {name: size for name, size in self._scaled.items() if name in wanted and wanted[name].throughput}
        for cluster_id in wanted:
            self._report(cluster_id)

    def scale(self, cluster_id: str, replicas: int) -> None:
        """Sets the size of a cluster that has a throughput band."""
        if self._scaled.get(cluster_id) != replicas:
            self._scaled[cluster_id] = replicas
            self._report(cluster_id)

    async def close(self) -> None:
        """It publishes nothing more, since the replicas may be left running for the next leader."""
        self._clusters, self._closed = {}, True
        for replica in self._living:
            replica.stop()
        await asyncio.gather(*(replica.task for replica in self._living), return_exceptions=True)

    def _status(self, cluster_id: str) -> ClusterStatus:
        retiring = tuple(replica.status for replica, its in self._draining.items() if its == cluster_id)
        return ClusterStatus(tuple(replica.status for replica in self._replicas.get(cluster_id, ())), retiring)

    def _inherit(self, cluster_id: str, cluster: Cluster | None, left: ClusterStatus) -> None:
        """Whatever serves is adopted, if only to be drained. What does not is kept only if it is up to date."""
        duty = cluster and self._duty(cluster)
        for status in (*left.replicas, *left.retiring):
            wanted = cluster is not None and status in left.replicas
            its = duty if wanted and duty and duty.fingerprint == status.fingerprint else None
            lease = its.create_lease() if its else GpuLease()
            adopted = self._around.runtime.adopt(status, lease) if status.address and status.in_service else None
            if not adopted:
                if not its:
                    continue
                status = replace(its.new_status(), id=status.id) if status.address else status
            replica = self._start(cluster_id, its, status, lease, adopted)
            if wanted:
                self._replicas.setdefault(cluster_id, []).append(replica)
            else:
                self._retire(cluster_id, cluster, replica)
        if duty:
            current = sum(status.fingerprint == duty.fingerprint for status in left.replicas)
            self._scaled[cluster_id] = current or len(left.replicas)

    def _resize(self, cluster: Cluster) -> None:
        """A replica is replaced if it is outdated, or if another needs its GPU."""
        duty, running = self._duty(cluster), self._replicas.get(cluster.id, [])
        fewest, most = cluster.bounds(duty.model)
        size = min(max(self._scaled.get(cluster.id, len(running)), fewest), most)
        current = [each for each in running if each.status.fingerprint == duty.fingerprint and not each.lease.displaced]
        kept = sorted(current, key=lambda replica: list(State).index(replica.status.state))[:size]
        kept += [self._start(cluster.id, duty, duty.new_status(), duty.create_lease()) for _ in range(size - len(kept))]
        superseded = self._select_superseded(cluster, duty, kept, [each for each in running if each not in current])
        self._replicas[cluster.id] = kept + superseded
        for replica in self._replicas[cluster.id]:
            replica.lease.phase = LeasePhase.SUPERSEDED if replica in superseded else LeasePhase.ACTIVE
        for replica in set(running) - set(self._replicas[cluster.id]):
            self._retire(cluster.id, cluster, replica)

    def _select_superseded(
        self, cluster: Cluster, duty: Duty, kept: list[Replica], outgoing: list[Replica]
    ) -> list[Replica]:
        """Those of `outgoing` that serve until `kept` are ready. They must give the same answers."""
        # Dedicated cores must be freed first, and a managed engine may use more GPU memory than its budget.
        stops_first = duty.need or duty.model.managed
        serving = [
            replica
            for replica in sorted(outgoing, key=lambda replica: replica.lease.displaced)
            if replica.ready and replica.status.edition == duty.edition
            if not stops_first or replica.status.fingerprint == duty.fingerprint
        ][: sum(not replica.ready for replica in kept)]
        states = {replica.status.state for replica in kept}
        in_progress = State.STARTING in states or cluster.id in self._draining.values()
        if State.WAITING in states and not in_progress and serving and serving[-1].lease.displaced:
            serving.pop()  # Its replacement needs its GPU memory.
        return serving

    def _retire(self, cluster_id: str, cluster: Cluster | None, replica: Replica) -> None:
        """There is no `cluster` if it was deleted under an earlier leader."""

        def drained(_: object) -> None:
            if not self._closed:
                del self._draining[replica]
                self._note(cluster_id)
                if cluster:
                    self._publish(self._clusters.get(cluster_id) or cluster.model_copy(update={"throughput": None}))

        if replica.status.address:
            self._draining[replica] = cluster_id
            replica.task.add_done_callback(drained)
        replica.retire()

    def _duty(self, cluster: Cluster) -> Duty:
        shape, units = unit_of(self._catalog, cluster)
        need = Need(shape.cpus * units, shape.gpus * units, shape.memory_gb * units) if cluster.tenant else None
        return Duty(self._catalog.get(Model, cluster.model), need, cluster.type == "hosting", shape.price_per_hour > 0)

    def _start(
        self,
        cluster_id: str,
        duty: Duty | None,
        status: ReplicaStatus,
        lease: GpuLease,
        adopted: AbstractAsyncContextManager[Berth] | None = None,
    ) -> Replica:
        self._living.add(
            replica := Replica(duty, status, self._around, partial(self._note, cluster_id), lease, adopted)
        )
        replica.task.add_done_callback(lambda _: self._living.discard(replica))
        return replica

    def _note(self, cluster_id: str) -> None:
        """A report goes through all of a cluster's replicas, so those that change together share one."""
        if cluster_id not in self._changed:
            self._changed.add(cluster_id)
            asyncio.get_running_loop().call_soon(self._report, cluster_id)

    def _report(self, cluster_id: str) -> None:
        self._changed.discard(cluster_id)
        if cluster := self._clusters.get(cluster_id):
            self._resize(cluster)
            self._publish(cluster)

    def _publish(self, cluster: Cluster) -> None:
        status = self.status(cluster)
        for observe in self._observers:
            observe(cluster, status)
