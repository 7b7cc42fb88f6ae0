"""This gateway's traffic as it tells the others, and theirs as it counts here."""

from collections import defaultdict, deque
from collections.abc import Callable

from submeter.core.catalog import Catalog
from submeter.core.fleet import Load, Tally, Traffic
from submeter.core.records import Cluster, Tenant
from submeter.core.status import Demand, Pulse
from submeter.gateway.pool import Pools
from submeter.gateway.rates import Rates

_TALLIES_KEPT = 12


class Sharing:
    def __init__(self, catalog: Catalog, pools: Pools, rates: Rates, clock: Callable[[], float]) -> None:
        self._catalog, self._pools, self._rates, self._clock = catalog, pools, rates, clock
        self._tallies = deque([Tally(0)], _TALLIES_KEPT)
        self._untold: dict[str, float] = defaultdict(float)
        self._unscaled: dict[str, float] = defaultdict(float)
        """Tokens that have arrived, by cluster: here since the last report, and anywhere since the last `demands`."""
        self._peers: dict[str, Traffic] = {}
        self._shared: set[str] = set()

    def tell(self) -> Traffic:
        loads = self._survey()
        self._tallies.append(Tally(self._tallies[-1].number + 1, dict(self._untold), dict(self._rates.untold)))
        self._untold.clear()
        self._rates.untold.clear()
        pulses = {name: link.pulse for name, link in self._pools.links.items() if link.pulse != Pulse()}
        return Traffic(loads, pulses, list(self._tallies))

    def hear(self, peers: dict[str, Traffic]) -> None:
        for name, traffic in peers.items():
            counted = self._peers[name].tallies[-1].number if name in self._peers else 0
            for tally in (tally for tally in traffic.tallies if tally.number > counted):
                self._count(tally)
        self._peers, before = peers, self._shared
        self._shared = {name for traffic in peers.values() for name in traffic.loads}
        for name in (before | self._shared) & self._pools.keys():
            self._pools[name].share(self._elsewhere(name))

    def demands(self) -> dict[str, Demand]:
        own, demands = self._survey(), {}
        for name in own.keys() | self._shared | self._unscaled.keys():
            backlog = sum(load.backlog_tokens for load in (own.get(name, Load()), *self._elsewhere(name)))
            demands[name] = Demand(self._unscaled.pop(name, 0), backlog)
        return demands

    def pulse(self, address_id: str) -> Pulse:
        found = [each.pulses[address_id] for each in self._peers.values() if address_id in each.pulses]
        found += [link.pulse] if (link := self._pools.links.get(address_id)) else []
        return Pulse(sum(each.beats for each in found), sum(each.calls for each in found))

    def _survey(self) -> dict[str, Load]:
        loads = {}
        for name, pool in list(self._pools.items()):
            if (tokens := pool.arrivals()) is not None:
                self._untold[name] += tokens
                self._unscaled[name] += tokens
            if any(load := pool.load()):
                loads[name] = load
            elif not self._catalog.with_id(Cluster, name) and pool.closed:
                del self._pools[name]
        return loads

    def _count(self, tally: Tally) -> None:
        for name, tokens in tally.arrived_tokens.items():
            self._unscaled[name] += tokens
        for tenant_id, requests in tally.requests.items():
            if tenant := self._catalog.with_id(Tenant, tenant_id):
                self._rates.count_elsewhere(tenant_id, requests, tenant.requests_per_minute, self._clock())

    def _elsewhere(self, cluster_id: str) -> list[Load]:
        return [traffic.loads[cluster_id] for traffic in self._peers.values() if cluster_id in traffic.loads]
