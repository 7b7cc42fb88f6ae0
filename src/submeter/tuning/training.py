"""The training loop."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import torch
from filelock import FileLock

from submeter.core.errors import InvalidRequest
from submeter.core.tuning import Checkpoint, Event, Finished, Started, Stepped, Validated
from submeter.engine.cpu.core_allocator import MAX_THREADS, count_usable_cores
from submeter.engine.gpu.memory import report_out_of_memory
from submeter.engine.hardware import choose_device
from submeter.tuning.examples import count_tokens
from submeter.tuning.job import Job
from submeter.tuning.learner import Learner
from submeter.tuning.progress import Score
from submeter.tuning.workspace import Workspace

SAVE_EVERY_S = 60
_MAX_GRADIENT_NORM = 1.0


def train(job: Job, clock: Callable[[], float] = time.monotonic) -> Iterator[Event]:
    folder = Path(job.spec.work_dir).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    device_name = choose_device(job.spec.device)
    with (
        FileLock(folder / "lock"),  # The process of a server that died may not have gone yet.
        report_out_of_memory(device_name) if device_name.startswith("cuda") else contextlib.nullcontext(),
    ):
        yield from _train(job, folder, clock)


def _train(job: Job, folder: Path, clock: Callable[[], float]) -> Iterator[Event]:
    """A step's events are sent before it is saved, so a crash can repeat an event but never lose one."""
    schedule, learner = job.schedule, Learner(job)
    optimizer = torch.optim.AdamW(learner.weights.values(), weight_decay=0, fused=True)
    workspace = Workspace(folder, learner.weights, optimizer)
    progress, saved_at = workspace.resume(job.fingerprint()), clock()
    yield Started(progress.step, schedule.total_steps)

    for step, batch in islice(enumerate(job.batches(), 1), progress.step, None):
        if schedule.stalled([checkpoint.validation.loss for checkpoint in progress.checkpoints]):
            break
        if (threads := min(count_usable_cores(), MAX_THREADS)) != torch.get_num_threads():
            torch.set_num_threads(threads)
        score = learner.learn(batch)
        norm = torch.nn.utils.clip_grad_norm_(learner.weights.values(), _MAX_GRADIENT_NORM, foreach=True)
        _require_finite(score.loss + norm.item(), job, step)
        optimizer.param_groups[0]["lr"] = schedule.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        progress.step = step
        progress.trained_tokens += count_tokens(batch)
        progress.since_checkpoint += score
        yield Stepped(step, schedule.total_steps, score.metrics(), progress.trained_tokens)

        if schedule.validates(step):
            validation = learner.evaluate(job.validation).metrics()
            _require_finite(validation.loss, job, step)
            yield Validated(step, validation)
            place = str(workspace.checkpoint(step, learner.export))
            progress.checkpoints.append(Checkpoint(step, place, progress.since_checkpoint.metrics(), validation))
            progress.since_checkpoint = Score()
            yield progress.checkpoints[-1]
        if schedule.validates(step) or clock() - saved_at >= SAVE_EVERY_S:
            workspace.save(progress)
            saved_at = clock()

    candidates = progress.checkpoints if schedule.plan.early_stopping_patience else progress.checkpoints[-1:]
    result = min(candidates, key=lambda checkpoint: checkpoint.validation.loss)
    yield Finished(result, progress.step, progress.trained_tokens, progress.step < schedule.total_steps)


def _require_finite(value: float, job: Job, step: int) -> None:
    if not math.isfinite(value):
        raise InvalidRequest(
            f"Training diverged at step {step}: the loss or its gradient is NaN or infinite. "
            f"Start a new job with a lower `learning_rate`, such as {job.schedule.plan.learning_rate / 10:.2g}.",
            code="training_diverged",
            param="learning_rate",
        )
