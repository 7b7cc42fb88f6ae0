"""`/v1/fine_tuning/jobs`."""

import json
import secrets
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from submeter.api.conversations import Labels
from submeter.api.files import bucket_of
from submeter.api.listing import listed
from submeter.api.services import Anyone, Counted, Server
from submeter.control.tuning.models import tunable
from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.core.fields import Name
from submeter.core.jobs import TuningEvent, TuningJob
from submeter.core.records import OPERATOR
from submeter.core.requests import parse
from submeter.core.tuning import Hyperparameters
from submeter.core.worker import Method
from submeter.store.paging import Page

router = APIRouter(prefix="/v1/fine_tuning/jobs", tags=["v1"])
Limit = Annotated[int, Query(ge=1, le=1000)]
Suffix = Annotated[Name, Field(max_length=64)]


class Settings(BaseModel, extra="forbid"):
    hyperparameters: dict[str, Any] | None = None


class Way(Settings):
    """The settings go beside `type`, or under its name."""

    type: Literal["supervised", "lora", "t-few"]
    supervised: Settings | None = None
    lora: Settings | None = None
    t_few: Settings | None = Field(default=None, alias="t-few")


class Order(Labels, Settings):
    model: str
    training_file: str | list[str]
    validation_file: str | None = None
    method: Way | None = None
    suffix: Suffix | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    cluster: Name | None = None
    integrations: Annotated[list[Any], Field(max_length=0)] | None = None

    def settings(self) -> Hyperparameters:
        way, merged = self.method, dict[str, Any]()
        if way and ((way.t_few and way.type != "t-few") or ((way.lora or way.supervised) and way.type == "t-few")):
            raise InvalidRequest("`method` holds settings for another type than its own. Move them.", param="method")
        for place in filter(None, (self, way, way and way.supervised, way and way.lora, way and way.t_few)):
            merged |= {name: value for name, value in (place.hyperparameters or {}).items() if value != "auto"}
        return parse(json.dumps(merged).encode(), Hyperparameters)


@router.post("")
async def create_job(order: Order, server: Server, caller: Counted) -> dict[str, Any]:
    """The file is checked before the job is queued. It is named by its id, or by a URL in the operator's bucket."""
    if order.validation_file or not isinstance(order.training_file, str):
        message = "A job takes one file, and holds a fifth of it out for validation. Put all the examples in it."
        raise InvalidRequest(message, param="validation_file" if order.validation_file else "training_file")
    asked: Method | None = None if not order.method else "t-few" if order.method.type == "t-few" else "lora"
    model = tunable(server.catalog, caller.owner, order.model, asked)
    assert model.fine_tuning
    seed = secrets.randbelow(2**31) if order.seed is None else order.seed
    settings = {"method": asked or model.fine_tuning.methods[0], "hyperparameters": order.settings(), "seed": seed}
    labels = {"suffix": order.suffix or "custom", "metadata": order.metadata}
    async with server.tuning.checks.take(caller.tenant):
        taken = await bucket_of(server, caller).take(order.training_file) if "/" in order.training_file else None
        file_id = taken.id if taken else order.training_file
        try:
            job = await server.tuning.create(
                caller.tenant, caller.owner, model, file_id, order.cluster, settings, **labels
            )
        except SubmeterError:
            if taken:
                await server.uploads.store.delete(taken.id)
            raise
    return _show(job)


@router.get("")
async def list_jobs(server: Server, caller: Anyone, after: str | None = None, limit: Limit = 20) -> dict[str, Any]:
    page = Page(limit, after)
    return listed(page, list(map(_show, await server.tuning.store.of_tenant(caller.tenant.id, page))))


@router.get("/{job_id}")
async def get_job(job_id: str, server: Server, caller: Anyone) -> dict[str, Any]:
    return _show(await server.tuning.store.get(caller.tenant.id, job_id))


@router.post("/{job_id}/cancel")
async def cancel_job(job_id: str, server: Server, caller: Anyone) -> dict[str, Any]:
    return _show(await server.tuning.cancel(caller.tenant.id, job_id))


@router.get("/{job_id}/events")
async def list_events(
    job_id: str,
    server: Server,
    caller: Anyone,
    after: str | None = None,
    limit: Limit = 20,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    job, page = await server.tuning.store.get(caller.tenant.id, job_id), Page(limit, after, order == "desc")
    return listed(page, list(map(_show_event, await server.tuning.store.events(job.id, page))))


@router.get("/{job_id}/checkpoints")
async def list_checkpoints(
    job_id: str, server: Server, caller: Anyone, after: str | None = None, limit: Limit = 10
) -> dict[str, Any]:
    """Only the checkpoint that became the job's model has a model's name."""
    job, page = await server.tuning.store.get(caller.tenant.id, job_id), Page(limit, after)
    checkpoints = [
        {
            "object": "fine_tuning.job.checkpoint",
            "id": event.id,
            "created_at": event.created_at,
            "fine_tuning_job_id": job.id,
            "fine_tuned_model_checkpoint": job.fine_tuned_model if event.data["step"] == job.result_step else "",
            "step_number": int(event.data["step"]),
            "metrics": event.data,
        }
        for event in await server.tuning.store.events(job.id, page, checkpoints=True)
    ]
    return listed(page, checkpoints)


def _show(job: TuningJob) -> dict[str, Any]:
    plain = ("id", "created_at", "model", "status", "training_file", "metadata", "cluster", "error", "finished_at")
    used = msgspec.to_builtins(job.checked.plan)
    return {
        "object": "fine_tuning.job",
        **{name: getattr(job, name) for name in (*plain, "fine_tuned_model", "trained_tokens")},
        "organization_id": job.owner or OPERATOR,
        "hyperparameters": used,
        "method": {"type": job.spec.method, job.spec.method: {"hyperparameters": used}},
        "seed": job.spec.seed,
        "total_steps": job.checked.total_steps,
        "result_files": [],
        "validation_file": None,
    }


def _show_event(event: TuningEvent) -> dict[str, Any]:
    fields = {name: getattr(event, name) for name in ("id", "created_at", "level", "message", "data")}
    return {
        "object": "fine_tuning.job.event",
        "type": "metrics" if event.data and not event.checkpoint else "message",
        **fields,
    }
