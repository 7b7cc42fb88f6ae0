import asyncio
import os
from pathlib import Path

import pytest

from submeter.cli.config import read_config
from tests.support.site import as_command, config_for, remote

ORACLE = Path(__file__).parents[2] / "examples" / "oracle.yaml"


@pytest.fixture
async def manager(site):
    return await site.tenant("team", role="manager", limits={"units": 3})


def create(user, kind, name, **fields):
    return user.call("POST", f"/admin/{kind}", {"name": name, **fields})


@pytest.mark.parametrize(
    ("model", "kind", "units", "limit", "counted", "hourly"),
    [
        ("cohere.command-r-16k", "hosting", 1, "small-cohere", 1, "6.5"),
        ("cohere.command-r-16k", "fine_tuning", 8, "small-cohere", 8, "52"),
        ("cohere.command-r-plus", "hosting", 1, "large-cohere", 2, "48"),
        ("meta.llama-3.1-70b-instruct", "hosting", 1, "llama2-70", 2, "24"),
        ("meta.llama-3.1-70b-instruct", "fine_tuning", 2, "llama2-70", 4, "48"),
        ("meta.llama-3.1-405b-instruct", "hosting", 1, "llama2-70", 8, "96"),
        ("cohere.command", "hosting", 1, "large-cohere", 1, "24"),
        ("cohere.command", "fine_tuning", 2, "large-cohere", 2, "48"),
        ("cohere.embed-english-v3.0", "hosting", 1, "embed-cohere", 1, "11"),
    ],
)
async def test_the_example_catalogue_counts_and_prices_units(site, manager, model, kind, units, limit, counted, hourly):
    await site.operator.ok("POST", "/admin/apply", read_config(ORACLE))
    cost = await manager.ok("POST", "/admin/estimate", {"model": model, "type": kind})
    assert (cost["units"], cost["increase_needed"], cost["price_per_hour"]["max"]) == (units, counted, hourly)
    refusal = await create(manager, "clusters", "own", model=model, type=kind)
    assert refusal.code == (403, "service_limit_exceeded")
    assert f"dedicated-unit-{limit}-count" in refusal.message and f"increase of {counted}:" in refusal.message
    assert (await create(manager, "clusters", "own", model="cohere.command-r-plus", type="fine_tuning")).status == 409


async def test_a_request_raises_a_limit_only_once_approved(site, manager):
    for verdict, expected in (("decline", 3), ("approve", 9)):
        asked = await manager.ok("POST", "/admin/tenants/team/limit-requests", {"limit": "units", "units": 9})
        path = f"/admin/limit-requests/{asked['name']}/{verdict}"
        assert [(await user.call("POST", path)).status for user in (manager, site.operator, site.operator)] == [
            403,
            200,
            409,
        ]
        assert (await manager.ok("GET", "/admin/limits"))["data"][0]["units"] == expected


async def test_concurrent_creates_pass_neither_a_limit_nor_fifty_endpoints(site, manager):
    made = await asyncio.gather(*(create(manager, "clusters", f"c{n}", model="base") for n in range(20)))
    assert sorted(answer.status for answer in made) == [200] * 3 + [403] * 17
    name = next(answer["name"] for answer in made if answer.status == 200)
    made = await asyncio.gather(*(create(manager, "endpoints", f"e{n}", cluster=name) for n in range(70)))
    assert sorted(answer.status for answer in made) == [200] * 50 + [409] * 20
    await site.operator.ok("PATCH", "/admin/tenants/team", {"limits": {}})
    sizes = [(await manager.call("PATCH", f"/admin/clusters/{name}", {"replicas": n})).status for n in (2, 0, 1)]
    assert sizes == [403, 200, 403]


async def test_names_are_per_tenant_and_dedicated_tokens_are_free_of_the_allowance(site, manager, upstream):
    rival, outsider = await site.tenant("rival", role="manager", limits={"units": 1}), await site.tenant(role="manager")
    for user, length in ((manager, 30_000), (rival, 5)):
        await create(user, "clusters", "own", model="base")
        await create(user, "endpoints", "mine", cluster="own", default_max_tokens=length)
    upstream.script = lambda body: [
        {"choices": [{"delta": {"content": str(body["max_tokens"])}, "finish_reason": "stop"}]}
    ]
    assert [(await user.chat(model="mine")).said[0] for user in (manager, rival)] == ["30000", "5"]
    assert await manager.quota() == (0, 0) and (await outsider.chat(model="mine")).status == 404
    for path in ("clusters/own?tenant=team", "endpoints/mine?tenant=team", "clusters/pool", "endpoints/chat"):
        assert {
            (await outsider.call(method, f"/admin/{path}", {})).status for method in ("GET", "PATCH", "DELETE")
        } == {404}
    assert (await site.operator.call("GET", "/admin/clusters/own")).status == 409
    assert (await site.operator.ok("GET", "/admin/clusters/own?tenant=rival"))["tenant"] == "rival"
    assert (await site.operator.call("DELETE", "/admin/tenants/rival")).status == 409


@pytest.mark.parametrize(
    ("kind", "fields", "status"),
    [
        ("endpoints", {"name": "chat", "cluster": "own"}, 409),
        ("endpoints", {"name": "a", "cluster": "own", "shared": True}, 403),
        ("endpoints", {"name": "a", "cluster": "pool"}, 400),
        ("clusters", {"name": "a", "model": "base", "tenant": "other"}, 403),
        ("clusters", {"name": "a", "model": "base", "throughput": {"max": 100}}, 400),
        ("clusters", {"name": "a", "model": "base", "type": "fine_tuning", "replicas": 2}, 400),
    ],
)
async def test_what_a_manager_may_not_write(manager, kind, fields, status):
    await create(manager, "clusters", "own", model="base")
    assert (await create(manager, kind, **fields)).status == status


async def test_a_band_is_in_whole_chunks_and_its_top_counts_against_the_limit(site, manager):
    await site.operator.ok("PATCH", "/admin/models/base", {"chunk_tokens_per_s": 980})
    assert (
        "{min: 0, max: 1960}"
        in (await create(manager, "clusters", "a", model="base", throughput={"max": 1000})).message
    )
    assert (await create(manager, "clusters", "a", model="base", throughput={"max": 4 * 980})).status == 403
    assert (await create(manager, "clusters", "a", model="base", throughput={"max": 3 * 980}))["state"] == "stopped"
    assert (await site.stranger.call("GET", "/ready")).status == 200


async def test_pruning_leaves_what_a_tenant_made(site, manager, upstream):
    await create(manager, "clusters", "own", model="base")
    config = {
        "models": [{"name": "base", "engine": "remote", "url": upstream.url, "source": "x", "hosting": {}}],
        "tenants": [{"name": "team"}],
    }
    await site.operator.ok("POST", "/admin/apply?prune=true", config)
    assert [each["name"] for each in (await site.operator.ok("GET", "/admin/clusters"))["data"]] == ["own"]


async def test_a_remote_model_has_no_dedicated_clusters_until_the_operator_offers_them(site, manager, upstream):
    elsewhere = {"engine": "remote", "url": upstream.url, "source": "x"}
    await create(site.operator, "models", "paid", **elsewhere)
    await create(site.operator, "models", "moved", engine="llama.cpp", source="/x.gguf")
    await site.operator.ok("PATCH", "/admin/models/moved", elsewhere)
    for model in ("paid", "moved"):
        for kind in ("hosting", "fine_tuning"):
            answer = await manager.call("POST", "/admin/clusters", {"name": "own", "model": model, "type": kind})
            assert answer.status == 409 and "offers no" in answer.message
    await site.operator.ok("PATCH", "/admin/models/paid", {"hosting": {}})
    await create(manager, "clusters", "own", model="paid")


async def test_a_deprecated_model_serves_and_names_its_successor(site, manager, upstream):
    await create(site.operator, "models", "next", engine="remote", url=upstream.url, source="x")
    await site.operator.ok("PATCH", "/admin/models/base", {"deprecated": True, "successor": "next"})
    headers = (await manager.chat()).headers
    assert (headers["x-model-deprecated"], headers["x-model-successor"]) == ("true", "next")
    assert (await manager.ok("GET", "/v1/models/chat"))["successor"] == "next"


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores and Linux")
async def test_a_unit_has_its_own_cores_and_one_that_does_not_fit_waits(tmp_path, tiny):
    cores = os.sched_getaffinity(0)

    def placed():
        return sorted((set(worker.cpu_affinity()) for worker in site.workers()), key=min)

    async with as_command(tmp_path, config_for({"source": str(tiny)})) as site:
        manager = await (await site.ready()).tenant(role="manager", limits={"units": 10**4})
        await create(manager, "clusters", "own", model="base")
        await site.cluster_is("ready", "own")
        assert placed() == [cores - {max(cores)}, {max(cores)}]
        await site.operator.ok(
            "POST", "/admin/models", {"name": "big", "source": str(tiny), "hosting": {"units": len(cores)}}
        )
        await create(manager, "clusters", "large", model="big")
        assert (
            f"cores: {len(cores)} needed, {len(cores) - 1} free"
            in (await site.cluster_is("waiting", "large"))["reason"]
        )
        await manager.ok("DELETE", "/admin/clusters/own")
        await site.cluster_is("ready", "large")
        assert placed() == [cores, cores] and (await manager.chat(max_tokens=1)).status == 200


async def test_what_tenants_do_never_stops_the_operators_file_or_edits(site, manager, upstream):
    config = config_for(remote(upstream) | {"chunk_tokens_per_s": 100})
    config["clusters"].append({"name": "own", "model": "base", "tenant": "team", "throughput": {"max": 300}})
    config["endpoints"].append({"name": "mine", "cluster": "own"})
    await create(await site.tenant(role="manager"), "clusters", "own", model="base", replicas=0)
    await site.operator.ok("POST", "/admin/apply", config)
    assert (await manager.call("DELETE", "/admin/endpoints/mine")).status == 403
    await site.operator.ok("PATCH", "/admin/models/base", {"chunk_tokens_per_s": 90})


async def test_a_model_can_be_kept_from_dedicated_hosting(site, manager):
    await site.operator.ok("PATCH", "/admin/models/base", {"hosting": None})
    assert "no dedicated hosting" in (await create(manager, "clusters", "own", model="base")).message
