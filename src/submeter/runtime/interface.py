"""What control needs of a place that runs replicas."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Protocol

from submeter.core.errors import Unavailable
from submeter.core.records import Model
from submeter.core.resources import Need
from submeter.core.status import Address, MachineStatus, ReplicaStatus
from submeter.core.tuning import Checked, Event, TuningSpec
from submeter.runtime.gpus.resources import Gpu, GpuLease
from submeter.runtime.health import Checks


class BerthLost(Unavailable):
    """Nothing more can run in this berth, and it is no fault of what ran there."""


class Running(Protocol):
    address: Address

    async def exited(self) -> str:
        """Waits for it to end by itself, and says how."""

    async def drain(self) -> None:
        """Waits for the replies that it knows to be under way. No more will be asked of it."""


class Berth(Protocol):
    """One replica's place, which outlasts its launches."""

    @property
    def machine(self) -> str: ...

    @property
    def log(self) -> str:
        """The end of what its processes printed, without secrets."""

    def launch(self) -> AbstractAsyncContextManager[Running]:
        """Starts the replica unless it runs already, or raises `SubmeterError`. It is gone when the context ends."""

    def train(self, spec: TuningSpec, home: str) -> AsyncGenerator[Checked | Event]:
        """`home` is a path or URL that holds `data.jsonl` and `work/`, and takes the place of the spec's paths.

        Closing the generator ends the process. If the process dies or hangs, the events simply stop.
        """

    async def lost(self) -> NoReturn:
        """Raises `BerthLost` when its machine dies."""


class Runtime(Protocol):
    checks: Checks

    def hold(
        self, name: str, model: Model, need: Need | None, waiting: Callable[[str], None], lease: GpuLease | None = None
    ) -> AbstractAsyncContextManager[Berth]:
        """Finds the berth of this name, or makes it. Until there is room, `waiting` hears what is missing.

        It may hear "" when room is on its way.
        """

    def adopt(self, status: ReplicaStatus, lease: GpuLease) -> AbstractAsyncContextManager[Berth] | None:
        """The berth of a replica that served under an earlier leader, unless it must have died with that one.

        It is taken on trust: neither entering it nor its first launch ever waits.
        """

    async def machines(self) -> list[MachineStatus]: ...

    async def list_gpus(self) -> list[Gpu]: ...

    async def default_shape(self) -> dict[str, Any]: ...

    async def keep_only(self, names: Callable[[], set[str]]) -> None:
        """Ends the other berths, which an earlier leader left."""

    def let_go(self) -> None:
        """From now on, whatever can outlive this process is left running for the next leader."""
