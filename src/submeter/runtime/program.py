"""Someone else's program, run under `keeper.py`, with the end of its log at hand."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator, Mapping

import msgspec
import psutil

from submeter.runtime.log import Log
from submeter.runtime.machine import family

_STOP_S = 30
"""A process that holds GPU memory is slow to go, even when it is killed."""
_READ_BYTES = 2**16
_REASON_LINES, _REASON_CHARACTERS = 8, 1500

log = logging.getLogger(__name__)


class Program:
    def __init__(self, keeper: Process, own: Log, berth: Log) -> None:
        """The log of its `berth` holds earlier launches too."""
        self.keeper, self._own, self._berth = keeper, own, berth
        self.reading = asyncio.create_task(self._read())

    def start(self, command: list[str]) -> None:
        assert self.keeper.stdin
        self.keeper.stdin.write(msgspec.json.encode(command) + b"\n")

    async def ended(self) -> str:
        """Waits for it to end, and says how."""
        while (status := self.keeper.returncode) is None:  # `wait` would also wait for orphans that hold the pipe.
            await asyncio.sleep(0.1)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.keeper.pid, signal.SIGKILL)  # What is left if the keeper itself was killed.
        await asyncio.wait([self.reading], timeout=1)
        return f"exited with status {status}" if 0 <= status <= 128 else f"was killed by signal {abs(status) % 128}"

    def last_words(self) -> str:
        """The server's log gets more, since the cause of a crash is often far above its last lines."""
        if not (text := self._own.text):
            return "It printed nothing."
        log.warning("An engine's log ends:\n%s", text)
        lines = [line for line in text.splitlines() if line.strip()]
        return "Its log ends: " + "\n".join(lines[-_REASON_LINES:])[-_REASON_CHARACTERS:]

    def listens_privately(self, port: int) -> bool:
        """Whether the port is its own, and on loopback alone."""
        hosts = []
        for process in family(self.keeper.pid):
            with contextlib.suppress(psutil.Error):
                listeners = (each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
                hosts += [ipaddress.ip_address(each.laddr.ip) for each in listeners if each.laddr.port == port]
        return bool(hosts) and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)

    async def _read(self) -> None:
        assert self.keeper.stdout
        while data := await self.keeper.stdout.read(_READ_BYTES):
            self._own.write(data)
            self._berth.write(data)


@contextlib.asynccontextmanager
async def kept(environment: Mapping[str, str], secret: str, printed: Log) -> AsyncIterator[Program]:
    """Nothing runs until `start`, so that all of it inherits the cores to which the keeper is pinned."""
    keeper = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "submeter.runtime.keeper"),
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
        env=environment,
        start_new_session=True,
    )
    for each in (own := Log(environment), printed):
        each.hide(secret)
    program = Program(keeper, own, printed)
    try:
        yield program
    finally:
        assert keeper.stdin
        keeper.stdin.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(program.ended(), _STOP_S)
        finally:
            program.reading.cancel()
