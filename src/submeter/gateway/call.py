"""What is known of one request as it moves down the pipeline."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from submeter.core.replies import Chunk
from submeter.core.usage import Answer, CacheOutcome, Entry, Hold
from submeter.gateway.access import Caller


@dataclass(slots=True)
class Call:
    caller: Caller
    began: float
    id: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    """Each stage adds what the client should be told."""
    asked: dict[str, str] = field(default_factory=dict)
    """The client's `X-cb-` headers, by the rest of their names in lower case."""
    cache: CacheOutcome | None = None
    conversation: str | None = None
    salt: str = ""
    """Narrows which of the tenant's prefixes a replica may reuse."""
    background: bool = False
    """It gets only the capacity that other requests leave."""
    in_job: bool = False
    """Its failure is not charged, since its job may send it again."""
    prepaid: Hold | None = None
    """What its job has reserved already."""
    answer: Callable[[Call, Chunk], Answer] | None = None
    """For a line of a batch: turns its reply into what is committed together with its charge."""
    entry: Entry | None = None
    """What the ledger was given."""
    first_token_s: float | None = None
    _started: float = field(default_factory=time.monotonic)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def __post_init__(self) -> None:
        self.id = self.id or new_request_id(self.began)


def new_request_id(now: float) -> str:
    """Ids rise with time, so the ledger is written at its end."""
    return f"{int(now * 1000):012x}{secrets.token_hex(8)}"
