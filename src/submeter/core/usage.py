"""What is counted against an allowance, and what the ledger keeps."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

Outcome = Literal["completed", "cancelled", "failed"]
CacheOutcome = Literal["hit", "miss"]


class Day(NamedTuple):
    """A tenant's calendar day."""

    date: str
    ends: datetime

    @classmethod
    def at(cls, now: float, timezone: str) -> Self:
        zone = ZoneInfo(timezone)
        today = datetime.fromtimestamp(now, zone).date()
        return cls(today.isoformat(), datetime.combine(today + timedelta(days=1), time(), zone))


class Standing(NamedTuple):
    used: int
    reserved: int


@dataclass(slots=True)
class Hold:
    """Tokens set aside for one request. They are charged to the day on which they were set aside."""

    tenant_id: str
    day: str
    tokens: int
    limit: int | None
    granted: bool = False

    def fits(self, standing: Standing) -> bool:
        return self.limit is None or standing.used + standing.reserved + self.tokens <= self.limit

    def hand_over(self, part: "Hold") -> bool:
        """Grants `part` out of this hold, if it can."""
        part.granted = self.granted and self.day == part.day and self.tokens >= part.tokens
        self.tokens -= part.tokens * part.granted
        return part.granted


class Entry(NamedTuple):
    """One request in the ledger."""

    id: str
    at: float
    day: str
    tenant_id: str
    tenant: str
    key: str
    endpoint: str
    model: str
    prompt_tokens: int
    completion_tokens: int
    allowance_tokens: int
    outcome: Outcome
    cache: CacheOutcome | None
    """On a hit, the tokens are those of the stored reply."""
    batch: bool
    input_price: str | None
    output_price: str | None
    """Of a million tokens, when the request was made."""


class Holding(NamedTuple):
    """A stretch of time, within one day, for which a cluster kept one size."""

    cluster_id: str
    began_ms: int
    ms: int
    day: str
    tenant_id: str
    tenant: str
    cluster: str
    product: str
    replicas: int
    units: int
    """As they are counted and priced."""
    price_per_hour: str
    minimum_hours: str
    closing: bool = False
    """It ends the cluster's account, and is what was left of its commitment."""


class Answer(NamedTuple):
    """What one line of a batch came to."""

    batch_id: str
    number: int
    ok: bool
    prompt_tokens: int
    completion_tokens: int
    body: bytes
