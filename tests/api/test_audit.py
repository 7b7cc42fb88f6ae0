import contextlib
import json
import sqlite3

from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from submeter.core.records import Tenant
from tests.support.batches import line, submit
from tests.support.browser import signed_in
from tests.support.site import ADMIN, in_process, submeter


async def changes(user, query=""):
    """Oldest first."""
    return (await user.ok("GET", f"/admin/audit{query}"))["data"][::-1]


def briefly(entries):
    return [" ".join(entry[name] for name in ("actor", "action", "kind", "name")) for entry in entries]


async def test_every_change_says_who_made_it(site, clock):
    await site.operator.ok("POST", "/admin/tenants", {"name": "a"})
    manager = await site.key("a", name="boss", role="manager")
    await site.operator.ok("PATCH", "/admin/tenants/a", {"daily_tokens": 50, "weight": 1})
    browser = await signed_in(manager)
    request = (await browser.ok("POST", "/admin/tenants/a/limit-requests", {"limit": "units", "units": 2}))["name"]
    await site.operator.ok("POST", f"/admin/limit-requests/{request}/decline", {"note": "No"})
    await browser.chat("A private prompt", max_tokens=1)
    batch = await submit(manager, [line(1, "A private prompt")])
    await browser.ok("DELETE", f"/v1/files/{batch.input_file_id}")
    await browser.call("DELETE", "/v1/files/nope")
    await site.operator.ok("DELETE", "/admin/tenants/a/cache")
    await browser.ok("DELETE", "/auth/session")
    await site.set(keywords="k" * 20_000)

    entries = await changes(manager)
    assert briefly(entries) == [
        "operator create tenant a",
        "operator create key boss",
        "operator update tenant a",
        "a/boss sign-in session boss",
        f"a/boss create limit-request {request}",
        f"operator update limit-request {request}",
        f"a/boss upload file {batch.input_file_id}",
        f"a/boss create batch {batch.id}",
        f"a/boss delete file {batch.input_file_id}",
        "operator purge cache a",
        "a/boss sign-out session boss",
    ]
    assert {(entry["tenant"], entry["at"]) for entry in entries} == {("a", clock.now)}
    assert entries[2]["fields"] == {"daily_tokens": [20000, 50]}
    assert entries[5]["fields"] == {"state": ["pending", "declined"], "note": [None, "No"]}
    assert entries[6]["fields"]["filename"] == [None, "in.jsonl"]
    everything = await changes(site.operator)
    assert "config create model base" in briefly(everything)
    assert everything[-1]["fields"]["keywords"][1].endswith("k... (20,000 characters)")
    assert not any(secret in json.dumps(everything) for secret in ("private", manager.key, "digest"))

    first = await manager.ok("GET", "/admin/audit?limit=6")
    rest = await manager.ok("GET", f"/admin/audit?limit=5&after={first['data'][-1]['id']}")
    assert (first["data"] + rest["data"], first["has_more"], rest["has_more"]) == (entries[::-1], True, False)
    status, printed = await submeter("--url", site.url, "--key", ADMIN, "audit", "a", "--limit", 9)
    assert (status, "daily_tokens: 20000 -> 50" in printed, "create" + " " * 3 + "tenant" in printed) == (
        0,
        True,
        False,
    )

    await site.operator.ok("DELETE", "/admin/tenants/a")
    heir = await site.tenant("a", role="manager")
    assert [entry["kind"] for entry in await changes(heir)] == ["tenant", "key"]
    assert "operator delete key boss" in briefly(await changes(site.operator))


async def test_earlier_revisions_enter_the_log_under_the_right_tenant(tmp_path, clock):
    engine = create_engine(f"sqlite:///{tmp_path / 'submeter.db'}")
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "submeter.store:migrations")
        command.upgrade(config, "0006")
    engine.dispose()
    history = [
        ["create tenant a", "create key old a"],
        ["delete key old a", "delete tenant a"],
        ["create tenant a", "create key new a", "create shape big"],
    ]
    with contextlib.closing(sqlite3.connect(tmp_path / "submeter.db")) as database, database:
        tenant = Tenant(id="second", name="a", created_at="2030-01-01T00:00Z")
        database.execute("INSERT INTO records VALUES ('second', 'tenant', ?)", [tenant.model_dump_json()])
        for number, texts in enumerate(history, start=1):
            described = [
                {"tenant": None, "fields": {}}
                | dict(zip(("action", "kind", "name", "tenant"), text.split(), strict=False))
                for text in texts
            ]
            database.execute("INSERT INTO revisions VALUES (?, 1, 'then', ?)", [number, json.dumps(described)])
    async with in_process(tmp_path, {}, clock) as site:
        assert briefly(await changes(site.operator, "?tenant=a")) == ["then create tenant a", "then create key new"]
        assert [entry["name"] for entry in await changes(site.operator)][:7] == [
            "a",
            "old",
            "old",
            "a",
            "a",
            "new",
            "big",
        ]
