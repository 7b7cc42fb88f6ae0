"""The further gateways of `--workers`. They share the server's socket, never lead, and end with it."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable

from submeter import app
from submeter.cli.process import run_until_signalled
from submeter.settings import Settings

_RESTART_PAUSE_S = 1

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def siblings(settings: Settings, listener: socket.socket) -> AsyncIterator[Callable[[], None]]:
    """Gives a function that tells them to finish their requests. The context ends when they have."""
    tasks = [asyncio.create_task(_keep(settings, number, listener)) for number in range(1, settings.workers)]

    def dismiss() -> None:
        for task in (task for task in tasks if not task.cancelling()):
            task.cancel()

    try:
        yield dismiss
    finally:
        dismiss()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _keep(settings: Settings, number: int, listener: socket.socket) -> None:
    own = {"SUBMETER_WORKER": str(number), "SUBMETER_DATA_DIR": str(settings.data_dir)}
    while True:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__, str(listener.fileno())),
            stdin=asyncio.subprocess.PIPE,
            env={**settings.environment, **own},
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        try:
            log.warning("Gateway %d ended with status %d, and is started again.", number, await process.wait())
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
                await process.wait()
        await asyncio.sleep(_RESTART_PAUSE_S)


async def _serve(settings: Settings, listener: socket.socket) -> None:
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)  # It closes however the server ends.
    async with app.running(settings) as services, app.listening(services, listener):
        gc.freeze()
        await asyncio.Future()


if __name__ == "__main__":
    run_until_signalled(given := Settings.read(), _serve(given, socket.socket(fileno=int(sys.argv[1]))))
