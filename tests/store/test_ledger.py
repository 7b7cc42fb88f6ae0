import asyncio
import contextlib
import random
from datetime import date

import pytest
from sqlalchemy.pool.base import _ConnectionFairy as PooledConnection

from submeter.core.errors import Unavailable
from submeter.core.usage import Entry, Hold, Holding
from submeter.store import reports
from submeter.store.accounts import LEASE_S
from submeter.store.gateways import GatewayStore
from submeter.store.holdings import HoldingStore
from submeter.store.ledger import Ledger

DAY = "2030-06-15"


def entry(name, tokens, cache=None):
    return Entry(
        name, 0, DAY, "t", "team", "key", "chat", "base", 7, tokens, tokens, "completed", cache, False, "1", None
    )


async def usage(database):
    (row,) = await reports.usage_by_day(database, date.min, date.max, ["t"])
    return row


@pytest.fixture
async def ledgers(database, clock):
    async with contextlib.AsyncExitStack() as stack:
        made = [Ledger(database, name, clock) for name in "abc"]
        for ledger in made:
            await stack.enter_async_context(ledger.running())
        yield made


@pytest.mark.parametrize("seed", range(3))
async def test_gateways_together_never_pass_the_limit_and_the_sums_agree(ledgers, database, seed):
    chance, charged = random.Random(seed), []

    async def request(name, ledger, tokens, spent):
        hold = Hold("t", DAY, tokens, 1000)
        assert sum(await ledger.reserve(hold)) <= 1000
        if hold.granted:
            await ledger.settle(hold, entry(name, spent))
            charged.append(spent)

    for wave in range(5):
        sizes = [chance.randint(1, 90) for _ in range(40)]
        await asyncio.gather(
            *(
                request(f"{wave}-{n}", chance.choice(ledgers), size, chance.randint(0, size))
                for n, size in enumerate(sizes)
            )
        )
    assert await ledgers[0].standing("t", DAY) == (sum(charged), 0)
    row = await usage(database)
    assert (row["requests"], row["allowance_tokens"]) == (len(charged), sum(charged))


async def test_a_silent_gateways_reservations_lapse(database, ledgers, clock):
    dead = Ledger(database, "dead", clock)
    async with dead.running():
        await dead.reserve(Hold("t", DAY, 60, 100))
    assert await ledgers[0].standing("t", DAY) == (0, 60)
    clock.now += LEASE_S + 1
    assert await ledgers[0].standing("t", DAY) == (0, 0)


@pytest.mark.parametrize("lands", [False, True])
async def test_a_commit_whose_outcome_is_unknown_counts_once(ledgers, database, monkeypatch, lands):
    def commit(connection):
        if lands:
            connection.dbapi_connection.commit()
        raise OSError("The connection broke")

    ledger, hold = ledgers[0], Hold("t", DAY, 40, 100)
    await ledger.reserve(hold)
    with monkeypatch.context() as patch:
        patch.setattr(PooledConnection, "commit", commit, raising=False)
        for operation in (ledger.reserve(Hold("t", DAY, 50, 100)), None):
            with pytest.raises(Unavailable):
                await (operation or ledger.settle(hold, entry("once", 30)))
    assert await ledger.reserve(Hold("t", DAY, 0, 100)) == await ledgers[1].standing("t", DAY) == (30, 0)
    assert (await usage(database))["requests"] == 1


async def test_usage_tells_hits_from_misses(ledgers, database):
    for number, cache in enumerate(["hit", "miss", "miss", "miss", None]):
        await ledgers[0].settle(Hold("t", DAY, 0, None), entry(str(number), 10, cache))
    row = await usage(database)
    assert [row[name] for name in ("cache_hits", "cache_hit_rate", "tokens_saved", "completion_tokens")] == [
        1,
        0.25,
        17,
        40,
    ]
    assert type(row["completion_tokens"]) is int


async def test_only_the_leader_bills(database):
    old, new = (GatewayStore(database, name, name) for name in ("old", "new"))
    for gateway in (old, new):
        await gateway.join(1, b"")
        await gateway.elect({})
    row = Holding("c", 0, 1000, DAY, "t", "team", "own", "unit", 1, 2, "3", "0")
    await HoldingStore(database, "old").append([row, row._replace(began_ms=1000)])
    await HoldingStore(database, "old").append([row])
    await new.elect({"old": 0})
    with pytest.raises(Unavailable):
        await HoldingStore(database, "new").append([row._replace(began_ms=5)])
    await new.elect({"old": 1})
    with pytest.raises(Unavailable):
        await HoldingStore(database, "old").append([row._replace(began_ms=2000)])
    assert [each["ms"] for each in await reports.time_sums(database, DAY[:7], None)] == [2000]
    assert (await HoldingStore(database, "new").open_accounts())["c"].began_ms == 1000
