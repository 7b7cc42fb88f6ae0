"""What each gateway tells the others."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

from submeter.core.status import Pulse


class Topic(StrEnum):
    """What a notice is about. Its subject is the id of one such thing."""

    CLUSTER = "cluster"
    MACHINES = "machines"
    LOG = "log"
    PURGE = "purge"
    BILL = "bill"
    NEW_JOB = "new job"
    CANCELLED_JOB = "cancelled job"


class Load(NamedTuple):
    """What a gateway has in hand for one cluster."""

    running: int = 0
    waiting: int = 0
    background: int = 0
    backlog_tokens: float = 0


class Tally(Struct):
    """What happened between two reports."""

    number: int
    arrived_tokens: dict[str, float] = {}
    """By cluster. One that was wanted at all is named."""
    requests: dict[str, int] = {}
    """By tenant."""


class Traffic(Struct):
    loads: dict[str, Load] = {}
    pulses: dict[str, Pulse] = {}
    """By address."""
    tallies: list[Tally] = []
    """The last few, so that a reader who misses a report misses nothing."""


class Report(Struct):
    host: str
    pid: int
    started_at: float
    revision: int = 0
    heard: int = 0
    """The last notice that it has acted on."""
    traffic: Traffic = field(default_factory=Traffic)
