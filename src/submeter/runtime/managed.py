"""Replicas of other people's engines, as child processes of the server."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from submeter.core.errors import ReplicaFailed
from submeter.core.records import Model, new_secret
from submeter.core.resources import Allotment
from submeter.core.status import Address
from submeter.runtime.gpus.resources import GpuAllocation
from submeter.runtime.health import answers
from submeter.runtime.interface import Running
from submeter.runtime.llama_cpp import LlamaCpp
from submeter.runtime.log import Log
from submeter.runtime.machine import Machine
from submeter.runtime.program import Program, kept
from submeter.runtime.recipe import HOST, Recipe
from submeter.runtime.vllm import Vllm

_RECIPES: dict[str, type[Recipe]] = {"vllm": Vllm, "llama.cpp": LlamaCpp, "command": Recipe}
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_POLL_S = 0.1


@dataclass
class _Engine:
    program: Program
    address: Address

    async def exited(self) -> str:
        return f"A replica {await self.program.ended()}. {self.program.last_words()}"

    async def drain(self) -> None:
        """These engines drop their replies when they are told to stop, and do not say how many they have."""


@dataclass
class Engines:
    session: aiohttp.ClientSession
    environment: Mapping[str, str]
    machine: Machine
    _ports: set[int] = field(default_factory=set)

    @contextlib.asynccontextmanager
    async def launch(
        self, model: Model, allotment: Allotment | None, gpus: GpuAllocation | None, printed: Log
    ) -> AsyncIterator[Running]:
        share = allotment or Allotment(
            self.machine.free.cores or self.machine.whole.cores, gpus.gpu_ids if gpus else (), 0
        )
        with self._port() as port:
            recipe, secret = _RECIPES[model.engine](model, share, gpus, allotment is not None, port), new_secret()
            async with kept(self._environment(share, gpus) | recipe.environment(secret), secret, printed) as program:
                with self.machine.confine(program.keeper.pid, allotment):
                    program.start(recipe.command())
                    yield _Engine(program, await self._await_ready(program, recipe, secret))

    def _environment(self, share: Allotment, gpus: GpuAllocation | None) -> dict[str, str]:
        environment = {**self.environment, **_NO_TELEMETRY, "OMP_NUM_THREADS": str(len(share.cores))}
        environment["PYTHONUNBUFFERED"] = "1"  # Or its log may lack its last lines.
        return environment | self.machine.build_gpu_environment(gpus)

    @contextlib.contextmanager
    def _port(self) -> Iterator[int]:
        """An engine may load for minutes before it binds, and the system would meanwhile offer its port again."""
        port = 0
        while not port or port in self._ports:
            with socket.create_server((HOST, 0)) as probe:
                port = probe.getsockname()[1]
        self._ports.add(port)
        try:
            yield port
        finally:
            self._ports.remove(port)

    async def _await_ready(self, program: Program, recipe: Recipe, secret: str) -> Address:
        model = recipe.model
        address = Address(
            id=secrets.token_hex(8),
            url=f"http://{HOST}:{recipe.port}/v1",
            secret=secret,
            model=recipe.served_name,
            engine=model.engine,
            concurrency=recipe.slots,
            context_tokens=model.context_tokens,
        )
        try:
            async with asyncio.timeout(model.start_timeout_s):
                while not (await _accepts(recipe.port) and await answers(self.session, address)):
                    if program.keeper.returncode is not None:
                        raise ReplicaFailed(f"The engine {await program.ended()} as it started.")
                    await asyncio.sleep(_POLL_S)
            if not program.listens_privately(recipe.port):
                raise ReplicaFailed(
                    f"The program itself, or a child of it, must listen on {HOST} alone: use `{{host}}`."
                )
            slots, context_tokens = recipe.capacity(await self._report(address, recipe.report_path))
        except TimeoutError:
            cause = f"The engine was not ready within its `start_timeout_s` of {model.start_timeout_s}."
        except ReplicaFailed as failure:
            cause = failure.message
        except aiohttp.ClientError, LookupError, ValueError:
            cause = f"The engine's {recipe.report_path} does not say what it loaded. Check its version."
        else:
            return replace(address, concurrency=slots, context_tokens=context_tokens)
        raise ReplicaFailed(f"{cause} {program.last_words()}")

    async def _report(self, address: Address, path: str | None) -> Any:
        if not path:
            return None
        async with self.session.get(address.url.removesuffix("/v1") + path, headers=address.headers) as response:
            return await response.json()


async def _accepts(port: int) -> bool:
    """Until it does, a health check would take the engine for dead."""
    try:
        _, writer = await asyncio.open_connection(HOST, port)
    except OSError:
        return False
    writer.close()
    return True
