"""Places berths on a Ray cluster, as named actors that outlive the leader that made them."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from submeter.core.errors import ReplicaFailed, Unavailable
from submeter.core.records import Model
from submeter.core.resources import Need
from submeter.core.status import MachineStatus, ReplicaStatus
from submeter.runtime.gpus.allocator import GpuAllocator
from submeter.runtime.gpus.estimates import build_gpu_request
from submeter.runtime.gpus.resources import Gpu, GpuAllocation, GpuLease
from submeter.runtime.interface import Berth, BerthLost
from submeter.runtime.machine import shortfall, unit_shape
from submeter.runtime.ray.berth import RayBerth, Term
from submeter.runtime.ray.channel import Fault
from submeter.runtime.ray.gpus import adapt_request, compute_num_gpus, exclude_reserved_gpus
from submeter.runtime.ray.wire import NodeStatus, role
from submeter.runtime.remote import Remotes

ORPHANED_AFTER_S = 600
_START_S = 20
"""An actor that is not up by then is taken to lack room. Ray does not tell the two apart."""
_REPLAN_S = 60
"""An actor with GPUs that is not up by then is planned again: Ray may have given its room to another."""
_RELEASE_LAG_S = 1
"""How long Ray takes to count the GPUs of a killed actor as free."""
_SUSPECT_S = 60
_PATIENCE_S = 10
_NO_ANSWER = "Ray does not answer. Check its head."
_NO_NODE = "No Ray node has a CPU. Add one with `ray start --address`."

Size = tuple[float, float, float]
log = logging.getLogger(__name__)


@dataclass
class _Claim:
    """A berth that has been asked for."""

    role: str
    waiting: Callable[[str], None]
    node_id: str | None = None
    hopeful_until: float = 0
    size: Size = (0, 0, 0)

    def hope(self) -> None:
        self.hopeful_until = time.monotonic() + _START_S
        self.waiting("")


class RayRuntime:
    def __init__(self, term: Term, remotes: Remotes) -> None:
        self._term, self._ask, self._remotes = term, term.channel.ask, remotes
        self.checks = remotes.checks
        self._berths: set[RayBerth] = set()
        self._claims: dict[RayBerth, _Claim] = {}
        self._suspects: dict[str, float] = {}
        """When a berth was last lost on each node. Ray may not know yet that it is dead."""
        self._gpu_allocator = GpuAllocator(self._list_unreserved_gpus)
        self._latest_nodes: list[NodeStatus] = []

    @contextlib.asynccontextmanager
    async def hold(
        self, name: str, model: Model, need: Need | None, waiting: Callable[[str], None], lease: GpuLease | None = None
    ) -> AsyncIterator[Berth]:
        if model.engine == "remote":
            yield self._remotes.berth(model)
            return
        async with self._owning(berth := RayBerth(self._term, name, lease=lease or GpuLease())):
            self._claims[berth] = _Claim(role(model, need), waiting)
            try:
                await self._place(berth, model, need)
            except Fault as fault:
                log.error("Ray could not start the actor %s: %s", name, fault)
                raise ReplicaFailed("A node could not start the replica. The server's log has the details.") from None
            finally:
                del self._claims[berth]
            async with _in_touch(berth):
                yield berth

    def adopt(self, status: ReplicaStatus, lease: GpuLease) -> contextlib.AbstractAsyncContextManager[Berth] | None:
        return self._remotes.adopt(status) or self._adopted(status, lease)

    async def machines(self) -> list[MachineStatus]:
        """Ray remembers each earlier life of a node."""
        try:
            machines = [node.machine for node in await asyncio.wait_for(self._nodes(), _PATIENCE_S)]
        except TimeoutError:
            raise Unavailable(_NO_ANSWER, retry_after_s=5) from None
        alive = [machine for machine in machines if machine.alive]
        dead = {each.name: each for each in machines if each.name not in {machine.name for machine in alive}}
        return sorted([*alive, *dead.values()], key=lambda machine: machine.name)

    async def list_gpus(self) -> list[Gpu]:
        nodes = [node for node in await self._nodes() if _has_gpus(node)]
        readings = await asyncio.gather(*(self._ask("read_gpus", node.id, int(node.machine.gpus)) for node in nodes))
        return [gpu for reading in readings for gpu in msgspec.convert(reading, list[Gpu])]

    async def default_shape(self) -> dict[str, Any]:
        """A unit of the smallest machine, among those with GPUs if there are any."""
        sizes = [Need(int(each.cpus), int(each.gpus), each.memory_gb) for each in await self.machines() if _works(each)]
        if not sizes:
            raise Unavailable(_NO_NODE)
        return min(map(unit_shape, sizes), key=lambda shape: (-shape["gpus"], shape["memory_gb"]))

    async def keep_only(self, names: Callable[[], set[str]]) -> None:
        with contextlib.suppress(TimeoutError):
            found = await asyncio.wait_for(self._ask("names"), _PATIENCE_S)
            strays = set(found) - names() - {berth.name for berth in self._berths}
            await asyncio.gather(*(RayBerth(self._term, name).end(started=True) for name in strays))

    def let_go(self) -> None:
        self._term.over = True

    @contextlib.asynccontextmanager
    async def _adopted(self, status: ReplicaStatus, lease: GpuLease) -> AsyncIterator[Berth]:
        berth = RayBerth(self._term, status.id, status.address, status.machine, lease=lease)
        async with self._owning(berth), _in_touch(berth):
            yield berth

    @contextlib.asynccontextmanager
    async def _owning(self, berth: RayBerth) -> AsyncIterator[None]:
        self._berths.add(berth)
        berth.record_gpus = self._gpu_allocator.record_allocation
        try:
            yield
        finally:
            self._berths.remove(berth)
            await self._end_berth(berth)
            if berth.report and berth.gone.is_set():
                self._suspects[berth.report.node_id] = time.monotonic()
            elif berth.report and not self._term.over:
                for claim in list(self._claims.values()):
                    if claim.role == berth.report.role:  # Most likely its successor, whose callers should wait.
                        claim.hope()

    async def _end_berth(self, berth: RayBerth) -> None:
        try:
            await berth.end(started=bool(berth.machine))
            if berth.report and berth.report.gpus and not self._term.over:
                await asyncio.sleep(_RELEASE_LAG_S)
        finally:
            self._gpu_allocator.release_gpus(berth.lease)

    async def _place(self, berth: RayBerth, model: Model, need: Need | None) -> None:
        claim, replan_s = self._claims[berth], _REPLAN_S
        while True:
            try:
                exists = await asyncio.wait_for(self._ask("exists", berth.name), _PATIENCE_S)
            except TimeoutError:
                claim.waiting(_NO_ANSWER)
                continue
            claim.hopeful_until = time.monotonic() + _START_S
            claim.size = (need.cpus, 0, need.memory_gb) if need else (0, 0, 0)
            if not exists:
                await self._create(berth, model, need, claim)
            hearing, replan_at = asyncio.create_task(berth.hear()), time.monotonic() + replan_s
            replan_s *= 2  # The node may only be slow.
            try:
                while not (await asyncio.wait([hearing], timeout=1))[0]:
                    if (claim.size[1] or exists) and time.monotonic() > replan_at:
                        await berth.end(started=False)
                    elif time.monotonic() > claim.hopeful_until:
                        missing = _missing(claim.size, await self._nodes())
                        if missing and not hearing.done():
                            claim.waiting(missing)
                node_id = claim.node_id = hearing.result().node_id
            except BerthLost:
                berth.gone.clear()
                await asyncio.sleep(0.5)
                continue
            finally:
                hearing.cancel()
            berth.machine = next((node.machine.name for node in await self._nodes() if node.id == node_id), node_id)
            return

    async def _create(self, berth: RayBerth, model: Model, need: Need | None, claim: _Claim) -> None:
        while not any(_works(node.machine) for node in await self._nodes()):
            claim.waiting(_NO_NODE)
            await asyncio.sleep(1)
        if gpus := await self._acquire_gpus(berth.lease, model, need, claim):
            claim.node_id, claim.size = gpus.machine, (claim.size[0], compute_num_gpus(gpus), claim.size[2])
            claim.hope()
        else:
            for pause_s in (0, 0.5):  # Ray takes a moment to count what was freed.
                await asyncio.sleep(pause_s)
                if not (missing := _missing(claim.size, nodes := await self._nodes())):
                    break
            else:
                claim.hopeful_until = 0
                claim.waiting(missing)
            claim.node_id = None if need else self._emptiest(claim.role, nodes)
        arguments = model.model_dump_json(), need, gpus, ORPHANED_AFTER_S
        await self._ask("create", berth.name, claim.size, claim.node_id, *arguments, guard=self._term.may_act)

    async def _acquire_gpus(
        self, lease: GpuLease, model: Model, need: Need | None, claim: _Claim
    ) -> GpuAllocation | None:
        """As on one machine, the operator's replicas do without GPUs if there are none that they can use."""

        def find_resource_shortage(node_id: str) -> str:
            return _missing(claim.size, [node for node in self._latest_nodes if node.id == node_id])

        self._gpu_allocator.release_gpus(lease)
        if not (request := build_gpu_request(model, need, lease)):
            return None
        nodes = await self._nodes()
        if not need and model.device == "auto" and not any(map(_has_gpus, nodes)):
            return None
        return await self._gpu_allocator.acquire_gpus(
            lease, adapt_request(request, nodes), claim.waiting, find_resource_shortage
        )

    async def _list_unreserved_gpus(self) -> list[Gpu]:
        gpus = await self.list_gpus()
        self._latest_nodes = await self._nodes()
        return exclude_reserved_gpus(gpus, self._latest_nodes, self._gpu_allocator.list_allocations())

    def _emptiest(self, its_role: str, nodes: list[NodeStatus]) -> str | None:
        """For a replica that asks for nothing. Ray would put it anywhere, even on a node that is only a gateway's."""
        placed = [(each.report.node_id, each.report.role) for each in self._berths - self._claims.keys() if each.report]
        placed += [(claim.node_id, claim.role) for claim in self._claims.values() if claim.node_id]
        alike, all_kinds = Counter(placed), Counter(node_id for node_id, _ in placed)

        def burden(node: NodeStatus) -> tuple[float, ...]:
            suspect = node.id in self._suspects and time.monotonic() - self._suspects[node.id] < _SUSPECT_S
            return suspect, alike[node.id, its_role], all_kinds[node.id], -node.machine.free_cpus

        return next((node.id for node in sorted(nodes, key=burden) if _works(node.machine)), None)

    async def _nodes(self) -> list[NodeStatus]:
        return msgspec.convert(await self._ask("nodes"), list[NodeStatus])


@contextlib.asynccontextmanager
async def _in_touch(berth: RayBerth) -> AsyncIterator[None]:
    task = asyncio.create_task(berth.keep_in_touch())
    try:
        yield
    finally:
        task.cancel()


def _works(machine: MachineStatus) -> bool:
    return machine.alive and machine.cpus >= 1


def _has_gpus(node: NodeStatus) -> bool:
    return _works(node.machine) and node.machine.gpus >= 1


def _missing(size: Size, nodes: list[NodeStatus]) -> str:
    """On the node that comes nearest."""
    machines = (node.machine for node in nodes if _works(node.machine))
    frees = [(each.free_cpus, each.free_gpus, each.free_memory_gb) for each in machines]

    def lack(free: Size) -> float:
        return sum(max(1 - there / wanted, 0) for wanted, there in zip(size, free, strict=True) if wanted)

    return shortfall(size, min(frees, key=lack)) if frees else _NO_NODE
