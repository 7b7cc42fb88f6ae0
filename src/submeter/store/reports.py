"""Sums over the ledger. Each takes the ids of the tenants to cover, or None for all that there have been."""

from collections.abc import Collection, Sequence
from datetime import date
from typing import Any

from sqlalchemy import Double, RowMapping, Table, case, cast, func, select

from submeter.store.database import Database
from submeter.store.schema import daily_time, daily_tokens

type Tenants = Collection[str] | None
_ROW = daily_tokens.c
_HIT = _ROW.cache == "hit"
_HITS = func.sum(case((_HIT, _ROW.requests), else_=0))
_SIDES: dict[str, Any] = {"input": func.sum(_ROW.prompt_tokens), "output": func.sum(_ROW.completion_tokens)}
_USAGE: dict[str, Any] = {
    "requests": func.sum(_ROW.requests),
    "prompt_tokens": func.sum(case((_HIT, 0), else_=_ROW.prompt_tokens)),
    "completion_tokens": func.sum(case((_HIT, 0), else_=_ROW.completion_tokens)),
    "allowance_tokens": func.sum(_ROW.allowance_tokens),
    "cache_hits": _HITS,
    "cache_hit_rate": cast(_HITS, Double) / cast(func.sum(case((_ROW.cache != "", _ROW.requests))), Double),
    "tokens_saved": func.sum(case((_HIT, _ROW.prompt_tokens + _ROW.completion_tokens), else_=0)),
}


async def usage_by_day(database: Database, since: date, until: date, tenants: Tenants) -> list[dict[str, Any]]:
    groups, days = _ROW["day", "tenant", "endpoint", "model"], (since.isoformat(), until.isoformat())
    return list(map(dict, await _sum(database, daily_tokens, list(groups), _USAGE, days, tenants)))


async def usage_by_model(database: Database, since: date, until: date) -> list[dict[str, Any]]:
    """Of all tenants together, by day."""
    groups, days = _ROW["day", "model"], (since.isoformat(), until.isoformat())
    return list(map(dict, await _sum(database, daily_tokens, list(groups), _USAGE, days, None)))


async def time_sums(database: Database, month: str, tenants: Tenants) -> Sequence[RowMapping]:
    groups = daily_time.c["tenant", "cluster", "closing", "product", "units", "price_per_hour"]
    return await _sum(database, daily_time, list(groups), {"ms": func.sum(daily_time.c.ms)}, _days(month), tenants)


async def token_sums(database: Database, month: str, tenants: Tenants) -> Sequence[RowMapping]:
    way = case((_HIT, "cached "), (_ROW.batch, "batch "), else_="").label("way")
    groups = [_ROW.tenant, _ROW.endpoint, _ROW.model, way, _ROW.input_price, _ROW.output_price]
    return await _sum(database, daily_tokens, groups, _SIDES, _days(month), tenants)


async def tokens_by_price(database: Database, month: str) -> Sequence[RowMapping]:
    """Of all tenants together."""
    return await _sum(database, daily_tokens, [_ROW.input_price, _ROW.output_price], _SIDES, _days(month), None)


def _days(month: str) -> tuple[str, str]:
    return f"{month}-01", f"{month}-31"


async def _sum(
    database: Database, table: Table, groups: list[Any], sums: dict[str, Any], days: tuple[str, str], tenants: Tenants
) -> Sequence[RowMapping]:
    query = select(*groups, *(total.label(name) for name, total in sums.items())).where(table.c.day.between(*days))
    query = query if tenants is None else query.where(table.c.tenant_id.in_(tenants))
    query = query.group_by(*groups).order_by(*groups)
    return await database.read(lambda connection: connection.execute(query).mappings().all())
