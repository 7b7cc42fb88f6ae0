"""Each cluster's demand and size, minute by minute."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import func, select

from submeter.store.database import Database, upsert
from submeter.store.schema import demands

KEPT_HOURS = 168
_POINTS = 240


class DemandStore:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    async def put(self, rows: list[dict[str, Any]]) -> None:
        statement = upsert(self._database.dialect, demands, "tokens_per_s", "replicas", "provisioned")
        await self._database.write(lambda connection: connection.execute(statement, rows), "demands")

    async def history(self, cluster_id: str, hours: int) -> list[dict[str, Any]]:
        """Over many hours, each point is the mean of several minutes."""
        query = select(
            (func.min(demands.c.minute) * 60).label("at"),
            func.avg(demands.c.tokens_per_s).label("demand_tokens_per_s"),
            func.avg(demands.c.provisioned).label("provisioned_tokens_per_s"),
            func.avg(demands.c.replicas).label("replicas"),
        ).where(demands.c.cluster_id == cluster_id, demands.c.minute > self._minutes_ago(hours))
        query = query.group_by(demands.c.minute // -(-hours * 60 // _POINTS)).order_by("at")
        return await self._database.read(lambda connection: list(map(dict, connection.execute(query).mappings())))

    async def sweep(self, _: object) -> None:
        await self._database.erase(demands.c.minute, demands.c.minute <= self._minutes_ago(KEPT_HOURS))

    def _minutes_ago(self, hours: int) -> int:
        return int(self._clock() // 60) - hours * 60
