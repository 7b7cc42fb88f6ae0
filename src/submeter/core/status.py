"""What is observed of running replicas. Control writes it, and the gateway routes by it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Self

from submeter.core.engines import Engine


class State(StrEnum):
    """In order of health. A cluster has the state of its healthiest replica."""

    READY = "ready"
    UNREADY = "unready"
    """It missed a health check. It keeps its requests, and gets no new ones."""
    STARTING = "starting"
    LOST = "lost"
    """It died or hung. Its requests are ended, and it is replaced at once."""
    FAILED = "failed"
    """It would not start. It keeps this state through the retries, so that callers are not left waiting."""
    WAITING = "waiting"
    """The machine has no room for it."""
    STOPPED = "stopped"
    """A cluster with no replicas."""


@dataclass
class Pulse:
    """What gateways note of a replica."""

    beats: int = 0
    """It rises whenever the replica sends something. One that is too busy for a check still lives."""
    calls: int = 0
    """Those under way."""


@dataclass(frozen=True, kw_only=True)
class Address:
    """How to call one replica. Each launch has its own."""

    id: str
    url: str
    secret: str | None = field(repr=False)
    model: str
    """The model's name on that server."""
    engine: Engine
    concurrency: int
    context_tokens: int | None
    key_env: str | None = None
    """The variable that holds a remote model's secret, which is not ours to publish."""
    loader_url: str | None = None
    """Where adapters are loaded, if not at `url`."""
    precision: str = ""
    """The arithmetic in use, if the engine reports it."""
    fallback_reason: str = ""
    """Why the engine uses a slower arithmetic or implementation than its default."""

    def keyed(self, environment: Mapping[str, str]) -> Self:
        return replace(self, secret=environment.get(self.key_env, "").strip()) if self.key_env else self

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.secret}"} if self.secret else {}


@dataclass(frozen=True)
class ReplicaStatus:
    state: State
    reason: str
    address: Address | None = None
    id: str = ""
    """The name of its berth, which it keeps from one launch to the next."""
    machine: str = ""
    fingerprint: str = ""
    """Of what it runs, and in how much room."""
    edition: str = ""
    """Replicas that agree in this give the same answers."""

    @property
    def in_service(self) -> bool:
        return self.state in (State.READY, State.UNREADY)


@dataclass(frozen=True)
class ClusterStatus:
    replicas: tuple[ReplicaStatus, ...] = ()
    retiring: tuple[ReplicaStatus, ...] = ()
    """These others are finishing their replies."""

    def keyed(self, environment: Mapping[str, str]) -> Self:
        """With the secrets of remote models, for one gateway's own use."""
        keyed = (replace(each, address=each.address and each.address.keyed(environment)) for each in self.replicas)
        return replace(self, replicas=tuple(keyed))

    @property
    def draining(self) -> int:
        return len(self.retiring)

    @property
    def ready(self) -> list[Address]:
        return [replica.address for replica in self.replicas if replica.address and replica.state is State.READY]

    @property
    def in_service(self) -> int:
        return sum(replica.in_service for replica in self.replicas)

    def lost_since(self, earlier: Self) -> set[str]:
        """The ids of the addresses that died or hung. A replica is lost too briefly for every gateway to see it so."""
        now = {each.id: each.address.id if each.address and each.in_service else None for each in self.replicas}
        then = {each.address.id: each.id for each in earlier.replicas if each.address}
        return {address for address, replica in then.items() if now.get(replica, address) != address}

    def count(self, state: State) -> int:
        return sum(replica.state is state for replica in self.replicas)

    @property
    def state(self) -> State:
        return min((replica.state for replica in self.replicas), key=list(State).index, default=State.STOPPED)

    @property
    def reason(self) -> str:
        if not self.replicas:
            return "It has no replicas."
        troubles = dict.fromkeys(replica.reason for replica in self.replicas if replica.reason)
        return " ".join([f"{self.count(State.READY)} of {len(self.replicas)} replicas ready.", *troubles])


@dataclass(frozen=True)
class MachineStatus:
    name: str
    alive: bool
    cpus: float
    gpus: float
    memory_gb: float
    free_cpus: float
    free_gpus: float
    free_memory_gb: float


@dataclass(frozen=True)
class Demand:
    """What the gateways tell the autoscaler of a cluster that is wanted. Tokens are input plus output."""

    arrived_tokens: float
    """Since it last told."""
    backlog_tokens: float
