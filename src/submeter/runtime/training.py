"""Training processes. `core/tuning.py` describes what they say."""

import asyncio
import contextlib
import logging
import platform
import time
from asyncio.subprocess import Process
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from submeter.core.errors import InvalidRequest, ReplicaFailed, Unavailable
from submeter.core.filesystems import is_url
from submeter.core.resources import Allotment
from submeter.core.tuning import DATA_FILE, WORK_FOLDER, Checked, Checkpoint, Event, Failed, Finished, TuningSpec
from submeter.runtime.gpus.resources import GpuAllocation, build_device_settings
from submeter.runtime.log import Log
from submeter.runtime.mirror import Mirror, scratch
from submeter.runtime.workers import Workers

_UPLOAD_EVERY_S = 60
_SAVE_WAIT_S = 60
HUNG_AFTER_S = 300
_IDLE_SHARE = 0.002
"""Of one core."""

log = logging.getLogger(__name__)


async def check(workers: Workers, spec: TuningSpec) -> Checked:
    async with contextlib.aclosing(_reports(workers, "check", spec, None, None, None)) as reports:
        report = await anext(reports, None)
    if isinstance(report, Checked):
        return report
    if isinstance(report, Failed) and report.code:
        raise InvalidRequest(report.reason, code=report.code, param=report.param)
    log.error("A check failed: %s", report)
    raise ReplicaFailed("The file could not be checked. The server's log has the details.")


async def train(
    workers: Workers, spec: TuningSpec, home: str, allotment: Allotment | None, gpus: GpuAllocation | None, printed: Log
) -> AsyncGenerator[Checked | Event]:
    with scratch(workers.cache_dir) if is_url(home) else contextlib.nullcontext(Path(home)) as folder:
        mirror = await asyncio.to_thread(Mirror, home, folder) if is_url(home) else None
        if mirror:
            await _transfer(mirror.download)
        elif not (folder / DATA_FILE).exists():
            yield Failed(f"{platform.node()} cannot see {home}. Mount it on every machine, or use --files-url s3://...")
            return
        spec = replace(spec, data=str(folder / DATA_FILE), work_dir=str(folder / WORK_FOLDER))
        spec = replace(spec, **build_device_settings(spec.device, gpus))
        uploaded_at = time.monotonic()
        async with contextlib.aclosing(_reports(workers, "train", spec, allotment, gpus, printed)) as events:
            async for event in events:
                if mirror and isinstance(event, Checkpoint) and not await _saved(mirror, event.step):
                    return
                due = time.monotonic() - uploaded_at > _UPLOAD_EVERY_S and not isinstance(event, Failed)
                if mirror and (due or isinstance(event, Checkpoint | Finished)):
                    await _transfer(mirror.upload)
                    uploaded_at = time.monotonic()
                yield _seen_from(home, event)


async def _transfer(work: Callable[[], None]) -> None:
    """An outage of the bucket is no fault of the job's."""
    try:
        await asyncio.to_thread(work)
    except FileNotFoundError:
        raise
    except Exception as error:
        log.error("The file store failed: %r", error)
        raise Unavailable("The file store cannot be reached.") from None


async def _saved(mirror: Mirror, step: int) -> bool:
    """The process announces a checkpoint just before it saves its state, and may die in between."""
    deadline = time.monotonic() + _SAVE_WAIT_S
    while await asyncio.to_thread(mirror.saved_step) < step:
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.05)
    return True


def _seen_from(home: str, event: Checked | Event) -> Checked | Event:
    """The process names its own copy, or that of the process which it resumes."""
    if isinstance(event, Finished):
        return replace(event, result=_seen_from(home, event.result))
    if isinstance(event, Checkpoint):
        return replace(event, folder=f"{home.rstrip('/')}/{WORK_FOLDER}/{Path(event.folder).name}")
    return event


async def _reports(
    workers: Workers,
    command: str,
    spec: TuningSpec,
    allotment: Allotment | None,
    gpus: GpuAllocation | None,
    printed: Log | None,
) -> AsyncGenerator[Checked | Event]:
    async with workers.spawn("tuning", command, allotment=allotment, gpus=gpus, printed=printed) as process:
        assert process.stdin
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
        while line := await _next_line(process):
            if line.startswith(b'{"type":'):
                yield msgspec.json.decode(line, type=Checked | Event)


async def _next_line(process: Process) -> bytes:
    """Empty if it has ended or hangs. A step may rightly take hours, so one that is silent must also be idle."""
    assert process.stdout
    while True:
        before_s = _cpu_s(process)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HUNG_AFTER_S):
                return await process.stdout.readline()
        if _cpu_s(process) - before_s < _IDLE_SHARE * HUNG_AFTER_S:
            log.warning("A training process has done nothing for %g seconds, and is ended.", HUNG_AFTER_S)
            return b""


def _cpu_s(process: Process) -> float:
    try:
        used = psutil.Process(process.pid).cpu_times()
    except psutil.NoSuchProcess:
        return 0
    return used.user + used.system
