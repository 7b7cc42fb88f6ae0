"""Cluster time in the ledger."""

from sqlalchemy import Connection, func, select

from submeter.core.usage import Holding
from submeter.store.database import Database
from submeter.store.gateways import check_leads
from submeter.store.schema import daily_time, holdings

_COLUMNS = [holdings.c[name] for name in Holding._fields]


class HoldingStore:
    def __init__(self, database: Database, gateway: str) -> None:
        self._database, self._gateway = database, gateway

    async def append(self, rows: list[Holding]) -> None:
        """A row that is sent again is kept once. Only the leader's are taken, so no time is billed twice."""

        def work(connection: Connection) -> None:
            check_leads(connection, self._gateway)
            statement = self._database.dialect.insert(holdings).on_conflict_do_nothing()
            connection.execute(statement, [row._asdict() for row in rows])

        await self._database.write(work, "holdings")

    async def open_accounts(self) -> dict[str, Holding]:
        """The latest row of each cluster whose account is not closed."""

        def work(connection: Connection) -> dict[str, Holding]:
            every = select(daily_time.c.cluster_id)
            latest = select(*_COLUMNS).order_by(holdings.c.closing.desc(), holdings.c.began_ms.desc()).limit(1)
            return {
                name: Holding(*connection.execute(latest.where(holdings.c.cluster_id == name)).one())
                for name in connection.scalars(every.except_(every.where(daily_time.c.closing))).all()
            }

        return await self._database.read(work)

    async def lifetime(self, cluster_id: str) -> tuple[Holding, int]:
        """A cluster's first row, and all its units times milliseconds."""

        def work(connection: Connection) -> tuple[Holding, int]:
            its = holdings.c.cluster_id == cluster_id
            first = select(*_COLUMNS).where(its).order_by(holdings.c.closing, holdings.c.began_ms).limit(1)
            total = select(func.sum(holdings.c.units * holdings.c.ms)).where(its, ~holdings.c.closing)
            return Holding(*connection.execute(first).one()), connection.scalar(total) or 0

        return await self._database.read(work)
