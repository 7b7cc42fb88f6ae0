"""A month's bill, from the ledger's sums."""

from collections.abc import Iterator, Mapping
from decimal import Context, Decimal, localcontext
from typing import Any, NamedTuple

from submeter.control.timekeeper import MS_PER_HOUR
from submeter.core.fields import plain
from submeter.store import reports
from submeter.store.database import Database

_PLACES = Decimal("1e-10")
"""An hour does not divide evenly, so each line of cluster time is rounded, once. Tokens need no rounding."""


class Line(NamedTuple):
    tenant: str
    cluster: str | None
    endpoint: str | None
    item: str
    units: int | None
    quantity: Decimal
    unit: str
    price: str
    amount: Decimal

    def written(self) -> dict[str, Any]:
        return self._asdict() | {"quantity": plain(self.quantity), "amount": plain(self.amount)}


async def bill(database: Database, month: str, tenants: reports.Tenants) -> dict[str, Any]:
    times, tokens = (
        await reports.time_sums(database, month, tenants),
        await reports.token_sums(database, month, tenants),
    )
    with localcontext(Context(prec=60)):
        lines = [_for_time(row) for row in times if row["ms"] and row["units"]]
        lines += [line for row in tokens for line in _for_tokens(row)]
        lines.sort(key=lambda line: line.tenant)
        totals = dict.fromkeys((line.tenant for line in lines), Decimal(0))
        for line in lines:
            totals[line.tenant] += line.amount
        return {
            "month": month,
            "data": [line.written() for line in lines],
            "tenants": {tenant: plain(total) for tenant, total in totals.items()},
            "total": plain(sum(totals.values(), Decimal(0))),
        }


async def overall(database: Database, month: str) -> dict[str, str]:
    """The total of everyone's bill, without its lines."""
    times, tokens = await reports.time_sums(database, month, None), await reports.tokens_by_price(database, month)
    with localcontext(Context(prec=60)):
        for_time = sum((_for_time(row).amount for row in times), Decimal(0))
        for_tokens = sum((amount for row in tokens for *_, amount in _sides(row)), Decimal(0))
        total = for_time + for_tokens
    return {"month": month, "clusters": plain(for_time), "tokens": plain(for_tokens), "total": plain(total)}


def _for_time(row: Mapping[Any, Any]) -> Line:
    hours, price = (Decimal(row["ms"]) / MS_PER_HOUR).quantize(_PLACES), row["price_per_hour"]
    item = row["product"] + ", rest of the commitment" * row["closing"]
    amount = (row["ms"] * row["units"] * Decimal(price) / MS_PER_HOUR).quantize(_PLACES)
    return Line(row["tenant"], row["cluster"], None, item, row["units"], hours, "hours", price, amount)


def _for_tokens(row: Mapping[Any, Any]) -> Iterator[Line]:
    for side, millions, price, amount in _sides(row):
        item = f"{row['model']} {row['way']}{side}"
        yield Line(row["tenant"], None, row["endpoint"], item, None, millions, "million tokens", price, amount)


def _sides(row: Mapping[Any, Any]) -> Iterator[tuple[str, Decimal, str, Decimal]]:
    for side in (side for side in ("input", "output") if row[side]):
        millions, price = Decimal(row[side]).scaleb(-6), row[f"{side}_price"] or "0"
        yield side, millions, price, millions * Decimal(price)
