"""Each tenant's requests per minute, as a bucket that holds a minute's worth and refills evenly."""

from collections import Counter

from submeter.core.errors import RateLimited
from submeter.gateway.call import Call


class Rates:
    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}
        self.untold: Counter[str] = Counter()
        """What was admitted since the other gateways were last told, by tenant."""

    def count_elsewhere(self, tenant_id: str, requests: int, limit: int, now: float) -> None:
        self._buckets[tenant_id] = self._spent(tenant_id, limit, now) + requests, now

    def admit(self, call: Call) -> None:
        """Call it as soon as the call begins. After a wait, the time since then would refill the bucket twice."""
        tenant, now = call.caller.tenant, call.began
        limit = tenant.requests_per_minute
        per_second = limit / 60
        spent = self._spent(tenant.id, limit, now)
        admitted = spent + 1 <= limit
        spent += admitted
        self.untold[tenant.id] += admitted
        self._buckets[tenant.id] = spent, now
        call.headers["x-ratelimit-limit-requests"] = str(limit)
        call.headers["x-ratelimit-remaining-requests"] = str(int(limit - spent))
        call.headers["x-ratelimit-reset-requests"] = f"{spent / per_second:.3f}s"
        if not admitted:
            raise RateLimited(
                f"Your tenant may send {limit:,} requests a minute. Slow down, or ask the operator for more.",
                code="rate_limit_exceeded",
                retry_after_s=(spent + 1 - limit) / per_second,
            )

    def _spent(self, tenant_id: str, limit: int, now: float) -> float:
        spent, then = self._buckets.get(tenant_id, (0.0, now))
        return min(max(spent - max(now - then, 0) * limit / 60, 0), limit)
