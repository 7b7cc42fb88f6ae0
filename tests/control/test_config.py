import asyncio

import pytest

from submeter.app import running
from submeter.control.reconciler import Reconciler
from submeter.core.errors import Conflict
from submeter.core.records import Cluster, Endpoint, Tenant
from submeter.runtime.workers import Workers
from submeter.settings import Settings
from tests.support.gpus import FakeGpus
from tests.support.site import in_process


def tenants(**fields):
    return {"tenants": [{"name": "a", **fields}]}


async def test_a_restart_applies_what_changed_in_the_file_and_keeps_other_edits(tmp_path, clock):
    async def start_with(config, edit=None):
        async with in_process(tmp_path, config, clock) as site:
            tenant = await site.operator.ok("PATCH", "/admin/tenants/a", edit or {})
            return tenant["daily_tokens"], tenant["weight"]

    assert await start_with(tenants(daily_tokens=1, weight=2), edit={"daily_tokens": 5}) == (5, 2)
    assert await start_with(tenants(daily_tokens=1, weight=2)) == (5, 2)
    assert await start_with(tenants(daily_tokens=1, weight=3)) == (5, 3)
    assert await start_with(tenants(daily_tokens=7)) == (7, 1)
    assert await start_with({}) == (7, 1)
    assert await start_with(None) == (7, 1)


@pytest.mark.parametrize(
    ("more", "says"),
    [
        ({"endpoints": [{"name": "e", "cluster": "nope"}]}, "needs the cluster `nope`"),
        ({"clusters": [{"name": "c"}]}, "In entry 1 of `clusters`, `model`"),
        ({"clusters": [{"name": "c", "model": "base"}] * 2}, "twice"),
        ({"clusters": {"c": {}}}, "must be a list"),
        ({"tenant": []}, "unknown section `tenant`"),
    ],
)
async def test_a_faulty_file_changes_nothing(site, more, says):
    assert says in (await site.operator.call("POST", "/admin/apply", tenants() | more)).message
    assert (await site.operator.ok("GET", "/admin/tenants"))["data"] == []


async def test_only_prune_deletes(site):
    await site.operator.ok("POST", "/admin/apply", tenants())
    planned = (await site.operator.ok("POST", "/admin/apply?prune=true&dry_run=true", tenants()))["data"]
    assert [(change["action"], change["name"]) for change in planned] == [
        ("delete", n) for n in ("chat", "pool", "base")
    ]
    assert (await site.operator.chat()).status != 404
    assert (await site.operator.ok("POST", "/admin/apply?prune=true", tenants()))["data"] == planned
    assert (await site.operator.chat()).status == 404


async def test_a_data_folder_has_one_server(site, tmp_path, clock):
    with pytest.raises(Conflict, match="Another server"):
        async with in_process(tmp_path, {}, clock):
            pass


async def test_the_starter_chooses_its_model_only_at_the_first_start(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(Reconciler, "reconcile", lambda _: None)
    monkeypatch.setattr(Workers, "describe", lambda *_: asyncio.sleep(0))
    (fake_gpus := FakeGpus(tmp_path)).patch_inventory(monkeypatch)
    for gpus in ([24], [80, 80], []):
        fake_gpus.set_gpus(*gpus)
        async with running(Settings.read(tmp_path), None, None, clock) as services:
            assert services.catalog.get(Cluster, "chat").model == "qwen3-4b-instruct-2507"


async def test_a_file_and_the_starter_leave_each_others_fields_alone(tmp_path, tiny, clock, monkeypatch):
    monkeypatch.setattr(Reconciler, "reconcile", lambda _: None)  # No replica is needed.
    config = {
        "clusters": [{"name": "chat", "model": tiny.name, "concurrency": 3}],
        "endpoints": [{"name": "chat", "cluster": "chat", "keywords": "Acme"}],
        "tenants": [{"name": "starter", "daily_tokens": 90_000}],
    }
    for each in (None, config, None):
        async with running(Settings.read(tmp_path), each, str(tiny), clock) as services:
            find = services.catalog.find
            assert find(Endpoint, "chat").shared and find(Tenant, "starter").limits == {"units": 4}
    assert (find(Cluster, "chat").concurrency, find(Endpoint, "chat").keywords) == (3, "Acme")
