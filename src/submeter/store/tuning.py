"""Fine-tuning jobs and their events."""

from typing import Any

import msgspec
from sqlalchemy import Connection, Select, delete, insert, select, update

from submeter.core.errors import NotFound
from submeter.core.jobs import TuningEvent, TuningJob
from submeter.store.database import Database, Departed
from submeter.store.paging import Page
from submeter.store.schema import tuning_events as events
from submeter.store.schema import tuning_jobs as jobs
from submeter.store.schema import versions

MAX_KEPT_PER_TENANT = 1000


class TuningStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, job: TuningJob) -> None:
        """The tenant's oldest finished jobs make room."""
        own = select(jobs.c.id).where(jobs.c.tenant_id == job.tenant_id).order_by(jobs.c.id.desc())

        def work(connection: Connection) -> None:
            connection.execute(insert(jobs), _row(job))
            connection.execute(delete(jobs).where(jobs.c.id.in_(own.offset(MAX_KEPT_PER_TENANT)), ~jobs.c.unfinished))

        await self._database.write(work, job.tenant_id)

    async def save(self, job: TuningJob, event: TuningEvent) -> None:
        row = _row(job)
        marks = {"id": event.id, "job_id": job.id, "step": event.data.get("step", 0), "checkpoint": event.checkpoint}

        def work(connection: Connection) -> None:
            statement = update(jobs).where(jobs.c.id == job.id, jobs.c.unfinished)
            if connection.execute(statement, row).rowcount:  # A leader that was replaced cannot reopen a job.
                connection.execute(insert(events), marks | {"body": msgspec.json.encode(event)})

        await self._database.write(work, job.id)

    async def next_version(self, tenant_id: str, family: str) -> int:
        first = self._database.dialect.insert(versions).values(tenant_id=tenant_id, family=family, highest=1)
        statement = first.on_conflict_do_update(
            index_elements=versions.primary_key, set_={"highest": versions.c.highest + 1}
        )
        return await self._database.write(
            lambda connection: int(connection.execute(statement.returning(versions.c.highest)).scalar_one())
        )

    async def rewind(self, job_id: str, step: int) -> None:
        """Forgets the steps that will be run again."""
        statement = delete(events).where(events.c.job_id == job_id, events.c.step > step)
        await self._database.write(lambda connection: connection.execute(statement))

    async def get(self, tenant_id: str, job_id: str) -> TuningJob:
        for job in await self._jobs(select(jobs.c.body).where(jobs.c.id == job_id, jobs.c.tenant_id == tenant_id)):
            return job
        raise NotFound(f"There is no job `{job_id[:100]}`. `submeter jobs list` shows yours.", code="not_found")

    async def of_tenant(self, tenant_id: str, page: Page) -> list[TuningJob]:
        return await self._jobs(page.of(select(jobs.c.body).where(jobs.c.tenant_id == tenant_id), jobs.c.id))

    async def unfinished(self, tenant_id: str | None = None) -> list[TuningJob]:
        query = select(jobs.c.body).where(jobs.c.unfinished).order_by(jobs.c.id)
        return await self._jobs(query.where(jobs.c.tenant_id == tenant_id) if tenant_id else query)

    async def events(self, job_id: str, page: Page, *, checkpoints: bool = False) -> list[TuningEvent]:
        query = page.of(select(events.c.body).where(events.c.job_id == job_id), events.c.id)
        query = query.where(events.c.checkpoint) if checkpoints else query
        bodies = await self._database.read(lambda connection: connection.scalars(query).all())
        return [msgspec.json.decode(body, type=TuningEvent) for body in bodies]

    async def sweep(self, departed: Departed) -> None:
        """Removes the finished jobs of tenants that are gone."""
        gone = await departed(await self._database.distinct(jobs.c.tenant_id))
        await self._database.erase(jobs.c.id, jobs.c.tenant_id.in_(gone) & ~jobs.c.unfinished)

    async def _jobs(self, query: Select[*tuple[Any, ...]]) -> list[TuningJob]:
        bodies = await self._database.read(lambda connection: connection.scalars(query).all())
        return [msgspec.json.decode(body, type=TuningJob) for body in bodies]


def _row(job: TuningJob) -> dict[str, object]:
    return {"id": job.id, "tenant_id": job.tenant_id, "unfinished": job.unfinished, "body": msgspec.json.encode(job)}
