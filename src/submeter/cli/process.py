"""What every gateway process sets up: its log, its limits and its signals."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import Coroutine

import uvloop

from submeter.logs import configure_logs
from submeter.settings import Settings


def run_until_signalled(settings: Settings, work: Coroutine[object, object, None]) -> None:
    configure_logs(settings)
    gc.set_threshold(10_000)  # Young collections traverse all in-flight requests, so run them less often.
    with contextlib.suppress(ValueError, OSError):  # Each request holds two sockets, and the usual limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def main() -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGINT, signal.SIGTERM):
            task.get_loop().add_signal_handler(number, task.cancel)
        await work

    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(main())
