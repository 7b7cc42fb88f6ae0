"""What a leader and its driver process say to each other, as one JSON line each. The first reply is to no question."""

from typing import Any, Literal

from msgspec import Struct

from submeter.core.records import Model
from submeter.core.resources import Need
from submeter.core.status import MachineStatus
from submeter.runtime.gpus.resources import GpuAllocation

WAIT_S = 2
"""The longest that an actor waits before it answers."""

Trouble = Literal["refused", "unavailable", "gone", "silent", "fault"]
"""A `SubmeterError`; the actor is dead or never was; Ray could not say; or any other exception."""


class Question(Struct, frozen=True):
    number: int
    method: str
    arguments: tuple[Any, ...]


class Reply(Struct, frozen=True):
    number: int
    value: Any = None
    trouble: Trouble | None = None
    message: str = ""


def role(model: Model, need: Need | None) -> str:
    """Berths with the same role stand in for each other."""
    return f"{model.name} {'dedicated' if need else 'floating'}"


class Report(Struct, frozen=True):
    node_id: str
    role: str
    log_version: int
    log: str | None
    gpus: GpuAllocation | None = None


class NodeStatus(Struct, frozen=True):
    id: str
    machine: MachineStatus
