"""Takes fine-tuning jobs in, on any gateway. The leader runs them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from submeter.control.fleet import Fleet
from submeter.control.registry import Registry
from submeter.control.tuning.clusters import choose_cluster
from submeter.control.tuning.models import CustomModels
from submeter.core.errors import Conflict, InvalidRequest, RateLimited, Unavailable
from submeter.core.fleet import Topic
from submeter.core.jobs import TuningJob, new_id
from submeter.core.records import Model, Tenant
from submeter.core.tuning import DATA_FILE, TuningSpec
from submeter.core.turns import Turns
from submeter.runtime import training
from submeter.runtime.workers import Workers
from submeter.store.files import HOMES
from submeter.store.tuning import TuningStore

MAX_UNFINISHED_PER_TENANT = 50
_MAX_WAIT_S = 600
_CANCEL_TRIES = 10


@dataclass
class TuningJobs:
    store: TuningStore
    models: CustomModels
    registry: Registry
    fleet: Fleet
    workers: Workers
    clock: Callable[[], float]
    checks: Turns = field(default_factory=lambda: Turns("checks of training files and adapters", _MAX_WAIT_S))
    """A check takes a process."""

    async def create(
        self,
        tenant: Tenant,
        owner: str | None,
        model: Model,
        file_id: str,
        cluster: str | None,
        settings: dict[str, Any],
        **labels: Any,
    ) -> TuningJob:
        """Call it in a turn of `checks`. Whatever could be refused is tried here, so that the caller hears of it."""
        await self.registry.edit(
            "", lambda draft: choose_cluster(draft, tenant.id, owner, model, cluster, []), dry_run=True
        )
        if len(await self.store.unfinished(tenant.id)) >= MAX_UNFINISHED_PER_TENANT:
            raise RateLimited(f"A tenant may have {MAX_UNFINISHED_PER_TENANT} unfinished jobs. Wait, or cancel one.")
        files, job_id = self.models.files, new_id("ftjob-")
        if (file := await files.get(tenant.id, file_id)).purpose != "fine-tune":
            raise InvalidRequest(
                f"That file's purpose is `{file.purpose}`. Upload it as `fine-tune`.", param="training_file"
            )
        await files.check_room(tenant, file.bytes)  # Now, since a model that has been paid for is always stored.
        how = {name: getattr(model, name) for name in ("source", "revision", "device", "precision", "context_tokens")}
        async with files.fetched(file) as data:
            spec = TuningSpec(data=str(data), work_dir="", **how, **settings)
            checked = await training.check(self.workers, spec)
            await files.folders.put(data, HOMES, job_id, DATA_FILE)
        await self.store.add(
            TuningJob(
                id=job_id,
                tenant_id=tenant.id,
                owner=owner,
                model=model.name,
                model_version=model.version,
                training_file=file_id,
                created_at=int(self.clock()),
                spec=spec,
                checked=checked,
                cluster=cluster or "",
                **labels,
            )
        )
        await self.fleet.announce(Topic.NEW_JOB, job_id)
        return await self.store.get(tenant.id, job_id)

    async def cancel(self, tenant_id: str, job_id: str) -> TuningJob:
        for _ in range(_CANCEL_TRIES):
            if not (job := await self.store.get(tenant_id, job_id)).unfinished:
                break
            await self.fleet.announce(Topic.CANCELLED_JOB, job_id)
        else:
            raise Unavailable("No gateway leads at this moment. Try again shortly.", retry_after_s=2)
        if job.status != "cancelled":
            raise Conflict(f"This job has {job.status}, so it cannot be cancelled.")
        return job
