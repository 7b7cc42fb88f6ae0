"""The leader's queue of fine-tuning jobs. Each cluster runs its own one after another."""

import asyncio
from collections.abc import Callable
from functools import partial

from submeter.control.draft import Draft
from submeter.control.reconciler import Reconciler
from submeter.control.tuning.clusters import choose_cluster
from submeter.control.tuning.jobs import TuningJobs
from submeter.control.tuning.run import Run
from submeter.core.errors import SubmeterError, Unavailable
from submeter.core.records import Cluster, Model
from submeter.core.status import State
from submeter.store.files import HOMES, Strays


class TuningQueue:
    def __init__(self, jobs: TuningJobs, reconciler: Reconciler, clock: Callable[[], float]) -> None:
        self._jobs, self._reconciler, self._clock = jobs, reconciler, clock
        self._registry, self._folders = jobs.registry, jobs.models.files.folders
        self._runs: dict[str, Run] = {}
        """The unfinished jobs, oldest first."""
        self._changing, self._strays = asyncio.Lock(), Strays(clock)
        self._revision = -1

    async def take_in(self, *_: object) -> None:
        """Finds the jobs that are new to it, and gives each a cluster."""
        async with self._changing:
            for job in await self._jobs.store.unfinished():
                if job.id not in self._runs:
                    home = self._folders.url(HOMES, job.id)
                    run = Run(job, self._jobs.store, self._jobs.models, self._registry.catalog, home, self._clock)
                    if not job.cluster_id:
                        await self._place(run)
                    self._runs[job.id] = run

    async def cancel(self, job_id: str, _: object) -> None:
        await self.take_in()
        async with self._changing:
            if run := self._runs.get(job_id):
                await run.cancel()

    async def advance(self) -> None:
        """Brings each job one step nearer to what its cluster allows."""
        catalog, busy = self._registry.catalog, set[str]()
        if not self._runs and self._revision == catalog.revision:
            return
        async with self._changing:
            for run in list(self._runs.values()):
                if not (cluster := catalog.with_id(Cluster, run.job.cluster_id)):
                    await run.fail("cluster_deleted", f"The cluster `{run.job.cluster}` was deleted.")
                if cluster and run.job.unfinished:
                    await run.keep_on(None if cluster.id in busy else self._reconciler.place(cluster.id))
                    if (status := self._reconciler.status(cluster)).state is State.WAITING:
                        await run.warn(status.reason)
                    busy.add(cluster.id)
                else:
                    await run.wind_up()
                    del self._runs[run.job.id]
                    self._revision = -1
                    await self._folders.remove(HOMES, run.job.id)
            for cluster in catalog.all(Cluster):
                if cluster.temporary and cluster.id not in busy:
                    await self._registry.edit("tuning", partial(Draft.delete, record=cluster))
            self._revision = catalog.revision

    async def sweep(self, _: object) -> None:
        """Makes up for a notice that was lost, and for a crash between a job's end and the removal of its folder."""
        await self.take_in()
        for name in self._strays.among(await self._folders.names(HOMES) - self._runs.keys()):
            await self._folders.remove(HOMES, name)

    async def close(self) -> None:
        await asyncio.gather(*(run.stop() for run in self._runs.values()))

    async def _place(self, run: Run) -> None:
        job, queued = run.job, [other.job.cluster_id for other in self._runs.values()]

        def plan(draft: Draft) -> Cluster:
            model = draft.catalog.get(Model, job.model)
            return choose_cluster(draft, job.tenant_id, job.owner, model, job.cluster or None, queued)

        try:
            cluster = await self._registry.edit(job.id, plan)
        except Unavailable:
            raise
        except SubmeterError as error:
            await run.fail(error.code or "cluster_unavailable", error.message)
            await run.wind_up()
        else:
            job.cluster, job.cluster_id = cluster.name, cluster.id
            await run.announce()
