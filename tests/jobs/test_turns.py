import asyncio
import threading

import aiohttp
import pytest

from submeter import tables
from submeter.jobs import prompt, queries
from tests.support.site import eventually

QUERY = {"query": "PROMPT '{x}' GIVEN SELECT * FROM d", "dry_run": True}


def upload(user, path="/v1/files", fields=(), files=1):
    form = aiohttp.FormData([("purpose", "dataset"), *fields])
    for _ in range(files):
        form.add_field("file", b"x\na", filename="d.csv")
    return user.call("POST", path, data=form)


def select(user):
    return user.call("POST", "/v1/prompt", QUERY)


@pytest.fixture
def stall(monkeypatch):
    """Makes the calls of a function wait while `stall.on` is set, until `stall.end` is."""

    def stall(module, name):
        real = getattr(module, name)

        def stalled(*arguments):
            if stall.on:
                stall.calls += 1
                stall.end.wait()
            return real(*arguments)

        monkeypatch.setattr(module, name, stalled)

    stall.on, stall.calls, stall.end = True, 0, threading.Event()
    yield stall
    stall.end.set()


@pytest.mark.parametrize(("ask", "work"), [(upload, (tables, "convert")), (select, (prompt, "rows"))])
async def test_one_tenants_slow_files_keep_no_other_waiting(site, stall, ask, work):
    slow, other = await site.tenant(), await site.tenant()
    await upload(slow), await upload(other)
    stall(*work)
    waiting = asyncio.gather(*(ask(slow) for _ in range(3)))
    await eventually(lambda: stall.calls)
    await other.quota()
    stall.on = False
    assert (await ask(other)).status == 200 and stall.calls == 1
    stall.end.set()
    assert [answer.status for answer in await waiting] == [200] * 3


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(queries, "MAX_WAIT_S", 0)


async def test_the_wait_for_a_turn_ends(impatient, site, stall):
    await upload(team := await site.tenant())
    stall(prompt, "rows")
    first = asyncio.create_task(select(team))
    await eventually(lambda: stall.calls)
    assert (await select(team)).code == (429, "queue_full")
    stall.end.set()
    assert (await first).status == (await select(team)).status == 200


@pytest.mark.parametrize("path", ["/v1/files", "/v1/custom-models"])
async def test_a_form_is_bounded(site, path):
    team = await site.tenant()
    assert "Too many fields" in (await upload(team, path, [("a", "b")] * 16)).message
    assert "maximum size of 64KB" in (await upload(team, path, [("a", "b" * 65_537)])).message
    assert "Too many files" in (await upload(team, path, files=5)).message
