"""The daily allowance: the most that a request can generate is reserved first, and what it did generate is charged."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from submeter.core.errors import RateLimited
from submeter.core.fields import plain
from submeter.core.records import Tenant
from submeter.core.requests import Request
from submeter.core.usage import Day, Entry, Hold, Outcome, Standing
from submeter.gateway.access import Route
from submeter.gateway.call import Call
from submeter.gateway.meter import Meter
from submeter.gateway.metrics import Metrics
from submeter.store.ledger import Ledger


class OverAllowance(RateLimited):
    def __init__(self, hold: Hold, day: Day, standing: Standing, arithmetic: str, advice: str) -> None:
        self.hold, self.day = hold, day
        only_reserved = hold.fits(Standing(standing.used, 0))
        ways = ["retry when your other requests have finished" * only_reserved, advice]
        remedy = ", or ".join(filter(None, [*ways, "ask the operator for a larger allowance"]))
        super().__init__(
            f"This request could pass your daily allowance: {standing.used:,} used + {standing.reserved:,} reserved + "
            f"{hold.tokens:,} expected ({arithmetic}) = {sum(standing) + hold.tokens:,}, and the limit is "
            f"{hold.limit:,}. It resets at {day.ends.isoformat()}. {remedy[0].upper()}{remedy[1:]}.",
            code="daily_token_limit_exceeded",
            retry_after_s=1 if only_reserved else None,
        )


class Quota:
    def __init__(self, ledger: Ledger, metrics: Metrics) -> None:
        self._ledger, self._metrics = ledger, metrics

    async def report(self, tenant: Tenant, now: float) -> dict[str, Any]:
        day, limit = Day.at(now, tenant.timezone), tenant.daily_tokens
        standing = await self._ledger.standing(tenant.id, day.date)
        return {
            "tenant": tenant.name,
            "limit": limit,
            **standing._asdict(),
            "remaining": None if limit is None else _remaining(limit, standing),
            "resets_at": int(day.ends.timestamp()),
            "timezone": tenant.timezone,
        }

    async def prepay(self, call: Call, tokens: int, arithmetic: str, advice: str) -> Hold:
        """Reserves tokens for a job, whose requests then draw on it. `release` must follow."""
        tenant = call.caller.tenant
        day = Day.at(call.began, tenant.timezone)
        hold = Hold(tenant.id, day.date, tokens, tenant.daily_tokens)
        if hold.limit is not None and hold.tokens:
            await self._take(call, hold, day, lambda _: (arithmetic, advice))
        return hold

    def release(self, hold: Hold | None) -> asyncio.Future[Standing]:
        """The result comes once this and every earlier charge is durable. Cancelling it stops nothing."""
        return self._ledger.settle(hold or Hold("", "", 0, None), None)

    @asynccontextmanager
    async def reserve(self, call: Call, route: Route, request: Request | None = None) -> AsyncIterator[Meter]:
        """Settles on every exit. A normal one returns only when the charge is durable.

        Give no request where nothing is generated: that is metered, and costs none of the allowance.
        """
        tenant, shared, meter = call.caller.tenant, route.endpoint.shared, Meter(request)
        day = Day.at(call.began, tenant.timezone)
        hold = Hold(tenant.id, day.date, meter.budget or 0, tenant.daily_tokens if shared else None)
        if request and hold.limit is not None and not (call.prepaid and call.prepaid.hand_over(hold)):
            await self._take(call, hold, day, partial(_ways_to_shrink, request))

        def settle(outcome: Outcome) -> asyncio.Future[Standing]:
            tried_again = (call.in_job and outcome == "failed") or (call.answer and outcome == "cancelled")
            if tried_again:
                return self._ledger.settle(hold, None)
            usage = meter.usage
            who = (tenant.id, tenant.name, call.caller.key, route.endpoint.name, route.model.name)
            tokens = (usage.prompt_tokens, usage.completion_tokens, meter.chargeable if shared else 0)
            batch, prices = bool(call.answer), route.model.prices if shared and outcome != "failed" else None
            first, second = map(plain, prices.of(hit=call.cache == "hit", batch=batch)) if prices else (None, None)
            entry = Entry(call.id, call.began, day.date, *who, *tokens, outcome, call.cache, batch, first, second)
            call.entry = entry
            self._metrics.count(call, entry)
            return self._ledger.settle(hold, entry, meter.answer)

        try:
            yield meter
        except Exception:
            _tell(call, hold, day, await settle("failed"))
            raise
        except BaseException:
            settle("cancelled").cancel()
            raise
        _tell(call, hold, day, await settle("completed"))

    async def _take(self, call: Call, hold: Hold, day: Day, explain: Callable[[int], tuple[str, str]]) -> None:
        """`explain` is given what is left, and says how the hold was worked out and how to shrink it."""
        standing = await self._ledger.reserve(hold)
        _tell(call, hold, day, standing)
        if not hold.granted:
            raise OverAllowance(hold, day, standing, *explain(_remaining(hold.limit or 0, standing)))


def _remaining(limit: int, standing: Standing) -> int:
    return max(limit - standing.used - standing.reserved, 0)


def _tell(call: Call, hold: Hold, day: Day, standing: Standing) -> None:
    if hold.limit is not None:
        call.headers["x-ratelimit-limit-tokens"] = str(hold.limit)
        call.headers["x-ratelimit-remaining-tokens"] = str(_remaining(hold.limit, standing))
        call.headers["x-ratelimit-reset-tokens"] = f"{day.ends.timestamp() - call.began:.0f}s"


def _ways_to_shrink(request: Request, left: int) -> tuple[str, str]:
    n = request.n or 1
    factors = {"max_tokens": request.max_tokens, "n": n, "prompts": request.choices // n}
    product = " x ".join(f"{name} {value:,}" for name, value in factors.items() if name == "max_tokens" or value != 1)
    ways = [f"lower max_tokens to {room:,} or less"] if (room := left // request.choices) else []
    return product, ", or ".join(ways + ["ask for fewer replies"] * (request.choices > 1))
