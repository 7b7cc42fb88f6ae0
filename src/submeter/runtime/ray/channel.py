"""The leader's end of its driver process, which it starts again whenever that ends."""

import asyncio
import contextlib
import importlib.util
import itertools
import logging
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import msgspec

from submeter.core.errors import InvalidRequest, ReplicaFailed, Unavailable, missing_extra
from submeter.runtime.interface import BerthLost
from submeter.runtime.ray.wire import Question, Reply

MACHINE_LOST = "A replica's machine was lost."
_CONNECT_S = 60
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_gcs_server_request_timeout_seconds": "10"}

Guard = Callable[[], Awaitable[None]]
log = logging.getLogger(__name__)


class Fault(Exception):
    """Its text is for the server's log, since it may name the operator's machines and folders."""


class Channel:
    def __init__(self, address: str, namespace: str, environment: Mapping[str, str]) -> None:
        host, _, port = address.rpartition(":")
        if not importlib.util.find_spec("ray"):
            raise missing_extra("cluster", "Ray")
        if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
            raise InvalidRequest("--ray-address is the head's HOST:PORT, as given to `ray start --address`.")
        if environment.get("RAY_AUTH_MODE", "").lower() != "token":
            raise InvalidRequest(
                "Without a token, anyone who reaches Ray can run code on it. "
                "Set RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN here and on every node."
            )
        self._address, self._head, self._namespace = address, (host.strip("[]"), int(port)), namespace
        self._environment = {**environment, **_QUIET}
        self._process: Process | None = None
        self._numbers = itertools.count(1)
        self._open: dict[int, asyncio.Future[Reply]] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Only the first connection must succeed."""
        keeping = asyncio.create_task(self._keep(connected := asyncio.Future[None]()))
        try:
            await connected
            yield
        finally:
            keeping.cancel()
            await asyncio.wait([keeping])

    async def ask(self, method: str, *arguments: Any, guard: Guard | None = None) -> Any:
        """Asks until Ray can answer, and awaits `guard` before each try."""
        while True:
            if guard:
                await guard()
            if (reply := await self._exchange(method, arguments)).trouble != "silent":
                break
            await asyncio.sleep(0.3)
        match reply.trouble:
            case "gone":
                raise BerthLost(MACHINE_LOST)
            case "refused":
                raise ReplicaFailed(reply.message)
            case "unavailable":
                raise Unavailable(reply.message)
            case "fault":
                raise Fault(reply.message)
        return reply.value

    async def _exchange(self, method: str, arguments: tuple[Any, ...]) -> Reply:
        stdin = self._process and self._process.stdin
        if not stdin or stdin.is_closing():
            return Reply(0, trouble="silent")
        self._open[number := next(self._numbers)] = reply = asyncio.Future[Reply]()
        try:
            stdin.write(msgspec.json.encode(Question(number, method, arguments)) + b"\n")
            return await reply
        finally:
            del self._open[number]

    async def _keep(self, connected: asyncio.Future[None]) -> None:
        told = ""
        while True:
            try:
                async with self._driver() as process:
                    if not connected.done():
                        connected.set_result(None)
                    told = ""
                    await self._listen(process)
                raise Unavailable(f"The connection to Ray at {self._address} broke. Replicas are left as they are.")
            except Exception as error:
                if not connected.done():
                    return connected.set_exception(error)
                if told != (told := str(error)):
                    log.warning("%s", told)
            await asyncio.sleep(1)

    async def _listen(self, process: Process) -> None:
        assert process.stdout
        self._process = process
        try:
            async for line in process.stdout:
                self._settle(msgspec.json.decode(line, type=Reply))
        finally:
            self._process = None
            for number in self._open:
                self._settle(Reply(number, trouble="silent"))

    def _settle(self, reply: Reply) -> None:
        if (waiting := self._open.get(reply.number)) and not waiting.done():
            waiting.set_result(reply)

    @contextlib.asynccontextmanager
    async def _driver(self) -> AsyncIterator[Process]:
        try:  # Ray itself would try for minutes.
            _, writer = await asyncio.wait_for(asyncio.open_connection(*self._head), 5)
        except OSError:
            raise Unavailable(
                f"Ray does not answer at {self._address}. Start its head, or check the address."
            ) from None
        writer.close()
        command = [sys.executable, "-P", "-m", "submeter.runtime.ray.driver", self._address, self._namespace]
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, env=self._environment, limit=2**26, start_new_session=True
        )
        try:
            assert process.stdout
            line = b""
            with contextlib.suppress(TimeoutError):
                line = await asyncio.wait_for(process.stdout.readline(), _CONNECT_S)
            if cause := msgspec.json.decode(line, type=Reply).message if line else "It did not answer.":
                raise Unavailable(
                    f"Cannot join Ray at {self._address}. This machine needs the cluster's RAY_AUTH_TOKEN, and a "
                    f"node of its own, such as `ray start --address {self._address} --num-cpus 0`. Ray says: {cause}"
                )
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
