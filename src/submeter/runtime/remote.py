"""A server that someone else runs. It takes no room, and launching it only checks that it answers."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NoReturn

from submeter.core.errors import InvalidRequest, ReplicaFailed
from submeter.core.records import Model
from submeter.core.status import Address, ReplicaStatus
from submeter.core.tuning import TuningSpec
from submeter.runtime.health import Checks
from submeter.runtime.interface import Berth, Running


@dataclass
class _Attached:
    address: Address

    async def exited(self) -> str:
        return await asyncio.Future[str]()

    async def drain(self) -> None:
        """The server stays."""


@dataclass
class _Elsewhere:
    checks: Checks
    address: Address
    trusted: bool = False
    machine: str = ""
    log: str = ""

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Running]:
        address, trusted, self.trusted = self.address, self.trusted, False
        if address.key_env and not address.secret:
            raise ReplicaFailed(f"The server's environment lacks {address.key_env}. Set it, and restart the server.")
        if not trusted:
            address = replace(address, id=secrets.token_hex(8))
            if not await self.checks.answers(address):
                raise ReplicaFailed(f"{address.url} does not answer.")
        yield _Attached(address)

    def train(self, spec: TuningSpec, home: str) -> NoReturn:
        raise InvalidRequest("A remote model cannot be tuned. Choose another.", code="not_tunable")

    async def lost(self) -> NoReturn:
        while True:
            await asyncio.Future()


@dataclass
class Remotes:
    checks: Checks
    environment: Mapping[str, str]

    def berth(self, model: Model) -> Berth:
        address = Address(
            id="",
            url=str(model.url),
            secret=None,
            key_env=model.api_key_env,
            model=model.source,
            engine="remote",
            concurrency=64,
            context_tokens=model.context_tokens,
        )
        return _Elsewhere(self.checks, address.keyed(self.environment))

    def adopt(self, status: ReplicaStatus) -> nullcontext[Berth] | None:
        if status.address and status.address.engine == "remote":
            return nullcontext(_Elsewhere(self.checks, status.address.keyed(self.environment), trusted=True))
        return None
