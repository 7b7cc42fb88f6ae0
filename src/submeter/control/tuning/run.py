"""One unfinished fine-tuning job: its process, its events, and its result."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from submeter.control.tuning.models import CustomModels
from submeter.core.catalog import Catalog
from submeter.core.errors import SubmeterError, Unavailable
from submeter.core.jobs import TuningEvent, TuningJob, new_id
from submeter.core.records import CustomModel
from submeter.core.tuning import WORK_FOLDER, Checkpoint, Failed, Finished, Metrics, Started, Stepped, Validated
from submeter.core.worker import ADAPTER_CONFIG, ADAPTER_FILES
from submeter.runtime.interface import Berth
from submeter.store.files import HOMES
from submeter.store.tuning import TuningStore

MAX_DEATHS = 3
"""In a row, with no checkpoint between."""
MAX_STEP_EVENTS = 500
_OUTAGE_PAUSE_S = 2

log = logging.getLogger(__name__)


@dataclass
class Run:
    job: TuningJob
    store: TuningStore
    models: CustomModels
    catalog: Catalog
    home: str
    clock: Callable[[], float]
    _task: asyncio.Task[None] | None = None
    _place: Berth | None = None
    _deaths: int = 0
    _warned: str = ""
    _ending: TuningEvent | None = None

    async def announce(self) -> None:
        checked = self.job.checked
        ignored = f" These fields play no part: {', '.join(checked.ignored_fields)}." * bool(checked.ignored_fields)
        split = (
            f"{checked.training_examples:,} examples to train on, and {checked.validation_examples:,} to validate on"
        )
        await self.store.save(self.job, self._event(f"Queued on `{self.job.cluster}`, with {split}.{ignored}"))

    async def keep_on(self, place: Berth | None) -> None:
        """Trains on `place`, and nowhere else."""
        if place is not self._place:
            await self.stop()
        self._place = place
        if place and (self._task is None or self._task.done()) and self.job.unfinished:
            self._task = asyncio.create_task(self._train(place))

    async def warn(self, reason: str) -> None:
        if reason != self._warned:
            self._warned, event = reason, self._event(f"The job waits. {reason}")
            event.level = "warn"
            await self.store.save(self.job, event)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def cancel(self) -> None:
        await self.stop()
        if self.job.unfinished and not self._adopt():
            self._end("cancelled", "The job was cancelled.")
        await self.wind_up()

    async def fail(self, code: str, message: str, param: str | None = None) -> None:
        if self._task is not asyncio.current_task():
            await self.stop()
        if self.job.unfinished and not self._adopt():
            self.job.error = {"code": code, "message": message, "param": param}
            self._end("failed", message)

    async def wind_up(self) -> None:
        """Stores how it ended."""
        await self.stop()
        if self._ending:
            await self.store.save(self.job, self._ending)
            self._ending = None

    async def _train(self, place: Berth) -> None:
        try:
            if not self._adopt():
                async with contextlib.aclosing(place.train(self.job.spec, self.home)) as events:
                    async for event in events:
                        await self._hear(event)
        except Unavailable:
            await asyncio.sleep(_OUTAGE_PAUSE_S)
            return
        except SubmeterError as error:
            await self.fail(error.code or "training_failed", error.message)
        except Exception:
            log.exception("The job %s met a failure", self.job.id)
        self._deaths += 1
        if self._deaths == MAX_DEATHS:
            await self.fail("training_failed", "The training process keeps dying or hanging. It may lack memory.")

    async def _hear(self, event: object) -> None:
        job = self.job
        match event:
            case Started(step=step):
                job.status = "running"
                await self.store.rewind(job.id, step)
                await self.store.save(
                    job, self._event(f"Training resumes after step {step}." if step else "Training has started.")
                )
            case Stepped(step=step, total_steps=total) if step % -(-total // MAX_STEP_EVENTS) == 0:
                data = {"step": step, "total_steps": total, **_named("train", event.training)}
                await self.store.save(job, self._event(f"Step {step} of {total}: {_told(event.training)}", data))
            case Validated(step=step):
                data = {"step": step, **_named("valid", event.validation)}
                await self.store.save(
                    job, self._event(f"Validation after step {step}: {_told(event.validation)}", data)
                )
            case Checkpoint(step=step):
                self._deaths, saved = 0, self._event(f"Saved a checkpoint at step {step}.", _metrics(event))
                saved.checkpoint = True
                await self.store.save(job, saved)
            case Finished():
                await self._publish(event)
            case Failed(code=None):
                log.error("The job %s failed: %s", job.id, event.reason)
                await self.fail("training_failed", "Training failed. The server's log has the details.")
            case Failed(code=str(code)):
                await self.fail(code, event.reason, event.param)

    async def _publish(self, finished: Finished) -> None:
        job, result = self.job, Path(finished.result.folder).name
        with self.models.files.workspace() as folder:
            for name in ADAPTER_FILES:
                await self.models.files.folders.get(folder / name, HOMES, job.id, WORK_FOLDER, result, name)
            if Path(job.spec.source).is_absolute():  # The operator's folders are not the tenant's business.
                config = json.loads((folder / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": job.model}
                (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
            origin = {"base_model": job.model, "base_source": job.spec.source, "base_version": job.model_version}
            metrics = _metrics(finished.result) | {"trained_tokens": finished.trained_tokens}
            fields = {"tenant": job.owner, "method": job.spec.method, "job": job.id, "metrics": metrics, **origin}
            await self.models.add(job.id, job.tenant_id, folder, job.suffix, None, **fields)
        self._adopt()

    def _adopt(self) -> bool:
        """Ends the job if its model exists, which a crash can leave it unaware of."""
        for model in self.catalog.all(CustomModel):
            if model.job == self.job.id:
                self.job.fine_tuned_model = model.name
                self.job.result_step, self.job.trained_tokens = (
                    int(model.metrics[name]) for name in ("step", "trained_tokens")
                )
                self._end("succeeded", f"The model `{model.name}` is ready, from step {self.job.result_step}.")
                return True
        return False

    def _end(self, status: Literal["succeeded", "failed", "cancelled"], message: str) -> None:
        self.job.status, self.job.finished_at, self._ending = status, int(self.clock()), self._event(message)

    def _event(self, message: str, data: dict[str, float] | None = None) -> TuningEvent:
        level: Literal["info", "error"] = "error" if self.job.status == "failed" else "info"
        return TuningEvent(new_id("ftevent-"), int(self.clock()), level, message, data or {})


def _named(split: str, metrics: Metrics) -> dict[str, float]:
    return {f"{split}_loss": metrics.loss, f"{split}_mean_token_accuracy": metrics.accuracy}


def _metrics(checkpoint: Checkpoint) -> dict[str, float]:
    return {"step": checkpoint.step, **_named("train", checkpoint.training), **_named("valid", checkpoint.validation)}


def _told(metrics: Metrics) -> str:
    return f"loss {metrics.loss:.4f}, token accuracy {metrics.accuracy:.1%}"
