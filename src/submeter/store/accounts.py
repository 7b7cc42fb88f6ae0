"""One transaction of the ledger. Every request waits for one, so its statements go straight to the driver."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Select, bindparam, case, exists, func, literal_column, select

from submeter.core.usage import Answer, Entry, Hold, Standing
from submeter.store.database import Database, upsert
from submeter.store.schema import answers, claims, ledger, meters

LEASE_S = 15
"""How long the reservations of a process that died stay in the way."""

type Account = tuple[str, str]
"""A tenant's id and a day."""
_NOTHING = Standing(0, 0)
_OWN = meters.c.process == bindparam("process")


class Operation(NamedTuple):
    hold: Hold
    settles: bool
    entry: Entry | None = None
    answer: Answer | None = None


class _Grace:
    """During an outage nobody can renew a lease. So for a while after it, those that held before it still do."""

    def __init__(self) -> None:
        self._before: float | None = None
        """The last commit that is not in or just after an outage."""
        self._until = 0.0

    def failed(self) -> None:
        self._until = math.inf

    def committed(self, now: float) -> None:
        self._until = min(self._until, now + LEASE_S)
        if now >= self._until:
            self._before = now

    def moment(self, now: float) -> float:
        """By which to judge other processes' leases."""
        return self._before if self._before and now < self._until else now


class Accounts:
    """A commit that fails may yet have landed, so the same operations can be sent again and count once."""

    def __init__(self, database: Database, process: str) -> None:
        self._dialect, self._process = database.dialect, process
        self._connection: Any = None
        self._doubted: dict[Account, Standing] = {}
        """This process's own rows as they stood before a commit that failed."""
        self._leased: set[Account] = set()
        self._renewed, self._grace = 0.0, _Grace()
        insert = self._dialect.insert
        self._set = self._dialect.writer(upsert(self._dialect, meters, "used", "reserved", "lease_ends"))
        self._append = self._dialect.writer(insert(ledger).on_conflict_do_nothing())
        claimed = exists().where(claims.c.name == bindparam("batch_id"), claims.c.gateway == bindparam("process"))
        given = select(*(bindparam(column.name, type_=column.type) for column in answers.columns)).where(claimed)
        self._answer = self._compile(insert(answers).from_select(answers.columns, given).on_conflict_do_nothing())
        self._recorded = self._compile(select(ledger.c.id).where(ledger.c.id == bindparam("id")))
        self._standings = lru_cache(64)(lambda count: self._compile(standings(count)))

    @property
    def idle(self) -> bool:
        return not (self._leased or self._doubted)

    def commit(self, operations: Sequence[Operation], now: float) -> list[Standing]:
        """Returns the standing after each operation."""
        accounts = {(each.hold.tenant_id, each.hold.day) for each in operations} | self._doubted.keys()
        if renewing := abs(now - self._renewed) >= LEASE_S / 5:
            accounts |= self._leased
        if not accounts:
            return []
        try:
            self._connection = self._connection or self._dialect.engine.raw_connection()
            cursor = self._connection.cursor()
            cursor.execute(self._dialect.begin_write(f"meter {tenant_id}" for tenant_id, _ in accounts))
            own, others = self._read(cursor, accounts, now)
            self._doubted = own.copy()
            results = self._apply(cursor, operations, own, others)
            lease = {"process": self._process, "lease_ends": now + LEASE_S}
            self._set(cursor, [{"tenant_id": a, "day": b, **own[a, b]._asdict(), **lease} for a, b in own])
            self._connection.commit()
        except Exception:
            for operation in operations:
                operation.hold.granted &= operation.settles
            self._grace.failed()
            self.close()
            raise
        self._doubted = {}
        self._grace.committed(now)
        self._renewed = now if renewing else self._renewed
        self._leased = (self._leased - accounts) | {account for account in own if own[account].reserved}
        return results

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.invalidate()

    def _read(
        self, cursor: Any, accounts: Collection[Account], now: float
    ) -> tuple[dict[Account, Standing], dict[Account, Standing]]:
        """This process's part of each account, and that of the others."""
        values: dict[str, object] = {"process": self._process, "now": self._grace.moment(now)}
        for number, (tenant_id, day) in enumerate(accounts):
            values |= {f"tenant{number}": tenant_id, f"day{number}": day}
        own, others = dict.fromkeys(accounts, _NOTHING), dict.fromkeys(accounts, _NOTHING)
        for tenant_id, day, *sums in cursor.execute(self._standings(len(accounts)), values).fetchall():
            if (account := (tenant_id, day)) in own:
                own[account], others[account] = Standing(*sums[:2]), Standing(*sums[2:])
        return own | self._doubted, others

    def _apply(
        self,
        cursor: Any,
        operations: Sequence[Operation],
        own: dict[Account, Standing],
        others: dict[Account, Standing],
    ) -> list[Standing]:
        results, entries = [], []
        for hold, settles, entry, answer in operations:
            account = hold.tenant_id, hold.day
            (used, reserved), rest = own[account], others[account]
            if not settles:
                hold.granted = hold.fits(Standing(used + rest.used, reserved + rest.reserved))
            elif entry and (not answer or self._keep(cursor, answer, entry)):
                used += entry.allowance_tokens
                entries.append(entry._asdict())
            reserved += hold.tokens * hold.granted * (-1 if settles else 1)
            own[account] = Standing(used, reserved)
            results.append(Standing(used + rest.used, reserved + rest.reserved))
        if entries:
            self._append(cursor, entries)
        return results

    def _keep(self, cursor: Any, answer: Answer, entry: Entry) -> bool:
        """False if its line has another answer, or its batch has gone to another gateway."""
        if cursor.execute(self._answer, answer._asdict() | {"process": self._process}).rowcount:
            return True
        return bool(cursor.execute(self._recorded, {"id": entry.id}).fetchall())

    def _compile(self, statement: Any) -> str:
        return str(statement.compile(self._dialect.engine))


def standings(count: int) -> Select[*tuple[Any, ...]]:
    """For that many accounts: the tenant, the day, this process's use and reservations, and those of the others."""
    alive = meters.c.lease_ends > bindparam("now")
    parts = (
        (_OWN, meters.c.used),
        (_OWN, meters.c.reserved),
        (~_OWN, meters.c.used),
        (~_OWN & alive, meters.c.reserved),
    )
    zero: Any = literal_column("0")
    query = select(meters.c.tenant_id, meters.c.day, *(func.sum(case(part, else_=zero)) for part in parts))
    for column, name in ((meters.c.tenant_id, "tenant"), (meters.c.day, "day")):
        query = query.where(column.in_([bindparam(f"{name}{number}") for number in range(count)]))
    return query.group_by(meters.c.tenant_id, meters.c.day)
