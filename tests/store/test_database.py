import asyncio
import threading

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, select, text, update

from submeter.core.errors import InvalidRequest, Unavailable
from submeter.store.database import Database
from submeter.store.schema import metadata
from submeter.store.schema import response_totals as totals


def test_the_migrations_build_todays_schema(database):
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


async def test_a_database_from_a_newer_version_is_refused(database, database_url):
    await database.write(lambda connection: connection.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(Unavailable, match="newer Submeter"):
        Database(database_url)


@pytest.mark.parametrize("url", ["mysql://user:secret@host/name", "secret", "postgresql://user:a@secret@host/name"])
def test_a_wrong_url_is_refused_and_not_repeated(url):
    with pytest.raises(InvalidRequest, match="postgresql://") as refusal:
        Database(url)
    assert "secret" not in refusal.value.message


async def test_a_cancelled_write_has_ended_before_its_task_does(database):
    began, go, ended = threading.Event(), threading.Event(), []
    task = asyncio.create_task(database.write(lambda _: ended.append(began.set() or go.wait())))
    await asyncio.to_thread(began.wait)
    task.cancel()
    asyncio.get_running_loop().call_later(0.05, go.set)
    await asyncio.wait([task])
    assert task.cancelled() and ended


async def test_writes_under_one_lock_lose_no_update(database):
    def count(connection):
        connection.execute(update(totals).values(bytes=connection.scalar(select(totals.c.bytes)) + 1))

    await database.write(lambda connection: connection.execute(insert(totals).values(tenant_id="a", bytes=0)))
    await asyncio.gather(*(database.write(count, "a") for _ in range(40)))
    assert await database.distinct(totals.c.bytes) == {40}


async def test_any_text_is_kept_and_erased(database):
    texts = ["", "\0", "\x01", "\x01\x02", "\x01\0\x02", "100% '; --", "🦉"]
    rows = [{"tenant_id": each, "bytes": 0} for each in texts]
    await database.write(lambda connection: connection.execute(insert(totals), rows))
    assert await database.erase(totals.c.tenant_id, totals.c.tenant_id.in_(["\0"])) == 1
    assert await database.distinct(totals.c.tenant_id) == set(texts) - {"\0"}
