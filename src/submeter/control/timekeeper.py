"""Writes down how long each tenant's cluster kept each size.

Time is written only once it has passed, and the clock starts afresh with each leader. So a crash loses at most one
period, to the tenant's gain, and the time without a leader is never billed. Nor is its host's sleep.
"""

import asyncio
import time
from collections.abc import Callable
from decimal import Decimal

from submeter.control.limits import commitment, unit_of
from submeter.core.catalog import Catalog
from submeter.core.fields import plain
from submeter.core.records import Cluster, Tenant
from submeter.core.status import ClusterStatus
from submeter.core.usage import Day, Holding
from submeter.store.holdings import HoldingStore

PERIOD_S = 60
MS_PER_HOUR = 3_600_000
_LEAST_SLEEP_S = 2


def slept_s() -> float:
    """It rises by the time that the host is suspended, or its clock is set forward."""
    return time.time() - time.monotonic()


class Timekeeper:
    def __init__(
        self, catalog: Catalog, store: HoldingStore, accounts: dict[str, Holding], clock: Callable[[], float]
    ) -> None:
        """`accounts` holds the latest row of each cluster that is not closed."""
        self._catalog, self.store, self._accounts, self._clock = catalog, store, accounts, clock
        self._running: dict[str, Holding] = {}
        self._unwritten: list[Holding] = []
        self._writing = asyncio.Lock()
        self._slept_s = slept_s()

    def observe(self, cluster: Cluster, status: ClusterStatus) -> None:
        """A replica is paid for from when it first answers until it has finished its last reply."""
        self._skip_sleep()
        old, replicas = self._running.get(cluster.id), status.in_service + status.draining
        if cluster.tenant and self._catalog.with_id(Cluster, cluster.id):
            shape, units = unit_of(self._catalog, cluster)
            tenant = self._catalog.get(Tenant, cluster.tenant)
            who = (tenant.id, tenant.name, cluster.name, shape.product or shape.name)
            terms = (plain(shape.price_per_hour), plain(commitment(cluster, shape)))
            new = Holding(cluster.id, 0, 0, "", *who, replicas, replicas * units * shape.multiplier, *terms)
        elif old and old.replicas and replicas:
            new = old._replace(began_ms=0, replicas=replicas, units=old.units // old.replicas * replicas)
        else:
            if old:
                self._cut(cluster.id)
                del self._running[cluster.id]
            return
        if old and old._replace(began_ms=0) != new:
            self._cut(cluster.id)
        if old or replicas:
            last = self._running.get(cluster.id) or self._accounts.get(cluster.id)
            began_ms = max(0 if old else self._now_ms(), last.began_ms + last.ms if last else 0)
            self._running[cluster.id] = new._replace(began_ms=began_ms)

    async def write(self, *, flush: Callable[[Holding], bool] = lambda _: False) -> None:
        """Writes the stretches that have ended, and those under way once they are a period long or `flush` says so."""
        async with self._writing:
            self._skip_sleep()
            for name, running in self._running.items():
                due = flush(running) or self._now_ms() - running.began_ms >= 1000 * PERIOD_S
                if due and (running.replicas or getattr(self._accounts.get(name), "replicas", 0)):
                    self._cut(name)
            if rows := self._unwritten.copy():
                await self.store.append(rows)
                del self._unwritten[: len(rows)]
            for gone in [name for name in self._accounts if not self._catalog.with_id(Cluster, name)]:
                if not self._unwritten and gone not in self._running:
                    await self._close(self._accounts[gone])
                    del self._accounts[gone]

    def _skip_sleep(self) -> None:
        before_s, self._slept_s = self._slept_s, slept_s()
        if (gap_s := self._slept_s - before_s) > _LEAST_SLEEP_S:
            for name, running in self._running.items():
                self._running[name] = running._replace(began_ms=running.began_ms + round(gap_s * 1000))

    def _cut(self, name: str) -> None:
        """Ends a cluster's stretch now, and starts the next. It is split where the tenant's day ends."""
        running, now_ms = self._running[name], self._now_ms()
        while running.began_ms < now_ms:
            day = self._day(running, running.began_ms)
            end_ms = min(now_ms, int(day.ends.timestamp() * 1000))
            self._accounts[name] = running._replace(ms=end_ms - running.began_ms, day=day.date)
            self._unwritten.append(self._accounts[name])
            self._running[name] = running = running._replace(began_ms=end_ms)

    async def _close(self, last: Holding) -> None:
        """The commitment is the one that held when the cluster first served."""
        first, unit_ms = await self.store.lifetime(last.cluster_id)
        owed_ms = max(int(Decimal(first.minimum_hours) * MS_PER_HOUR) - unit_ms, 0)
        day = self._day(last, self._now_ms()).date
        await self.store.append([first._replace(closing=True, began_ms=0, ms=owed_ms, day=day, replicas=0, units=1)])

    def _day(self, row: Holding, at_ms: int) -> Day:
        tenant = self._catalog.with_id(Tenant, row.tenant_id)
        return Day.at(at_ms / 1000, tenant.timezone if tenant else "UTC")

    def _now_ms(self) -> int:
        return round(self._clock() * 1000)
