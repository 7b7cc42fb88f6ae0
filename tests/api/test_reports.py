"""What the console's lists, totals and downloads are made from."""

import csv
import io
from decimal import Decimal

from tests.support.batches import reaches
from tests.support.upstream import says


async def test_totals_cover_every_tenant_even_a_deleted_one(site, clock):
    operator = site.operator
    await operator.ok("PATCH", "/admin/models/base", {"prices": {"input": "0.1", "output": "0.3"}})
    await operator.ok("PATCH", "/admin/shapes/default", {"price_per_hour": "1"})
    for name in "abc":
        await (await site.tenant(name, limits={"units": 1})).chat(max_tokens=10)
    await operator.ok("POST", "/admin/clusters", {"name": "own", "model": "base", "tenant": "b"})
    await site.cluster_is("ready", "own")
    await operator.ok("DELETE", "/admin/tenants/c")
    clock.now += 1200
    sums = await operator.ok("GET", "/admin/bill/total")
    assert (sums["clusters"], Decimal(sums["tokens"])) == ("0.3333333333", Decimal("3e-6") * Decimal("3.7"))
    assert sums["total"] == (await operator.ok("GET", "/admin/bill"))["total"]
    (day,) = (await operator.ok("GET", "/admin/usage/total"))["data"]
    assert (day["model"], day["requests"], day["completion_tokens"]) == ("base", 3, 30)


async def test_a_list_goes_on_after_a_changed_record_and_refuses_a_deleted_one(site):
    operator, made = site.operator, []
    for name in ("Ops", "Ops-2"):
        await site.tenant(name)
        made.append(await operator.ok("POST", f"/admin/tenants/{name}/limit-requests", {"limit": "units", "units": 1}))
    assert (await operator.ok("GET", "/admin/limit-requests?search=Ops"))["data"] == made
    assert (await operator.ok("GET", "/admin/limit-requests?tenant=Ops"))["data"] == made[:1]
    first, rest = f"/admin/limit-requests/{made[0]['name']}", f"/admin/limit-requests?after={made[0]['id']}"
    await operator.ok("POST", f"{first}/approve")
    assert (await operator.ok("GET", f"{rest}&state=pending"))["data"] == made[1:]
    await operator.ok("DELETE", first)
    assert "start again" in (await operator.call("GET", rest)).message


async def test_an_estimate_for_a_resize_counts_what_the_cluster_holds(site):
    team = await site.tenant(role="manager", limits={"units": 3})
    await team.ok("POST", "/admin/clusters", {"name": "estimate", "model": "base", "replicas": 2})

    async def increase(replicas, **name):
        cost = await team.ok("POST", "/admin/estimate", {"model": "base", "replicas": replicas, **name})
        return cost["increase_needed"]

    assert [await increase(3), await increase(3, name="estimate"), await increase(5, name="estimate")] == [2, 0, 2]
    await site.operator.ok("PATCH", f"/admin/tenants/{team.name}", {"limits": {}})
    assert [await increase(1, name="estimate"), await increase(3, name="estimate")] == [0, 3]


async def test_a_querys_rows_come_as_csv_with_no_formula(site, upstream):
    upstream.script, team = says("=1+1"), await site.tenant()
    query = {"query": "PROMPT '{a}' OPTIONS (max_tokens=5), METADATA GIVEN a = ARRAY['@é', '-2']"}
    direct = await team.call("POST", "/v1/prompt/csv", await team.ok("POST", "/v1/prompt", query))
    rows = csv.DictReader(io.StringIO(direct.text.removeprefix("\ufeff")))
    assert [(row["given.a"], row["response"]) for row in rows] == [("'@é", "'=1+1"), ("-2", "'=1+1")]

    started = await team.call("POST", "/v1/prompt", query | {"background": True})
    await reaches(team, batch := await team.sdk.batches.retrieve(started["batch"]["id"]), "completed")
    assert (await team.call("GET", f"/v1/batches/{batch.id}/csv")).text == direct.text
    wide = {"rows": [{"given": dict.fromkeys(map(str, range(2001)))}]}
    assert (await team.call("POST", "/v1/prompt/csv", wide)).status == 413


async def test_a_config_may_be_yaml_within_bounds(site):
    def apply(text):
        sent = {"data": io.BytesIO(text.encode()), "headers": {"Content-Type": "application/yaml"}}
        return site.operator.call("POST", "/admin/apply", **sent)

    typed = "\ufefftenants:\r\n- &first {name: 007, weight: 2}\r\n- {<<: *first, name: b, timezone: }\r\n"
    assert [change["name"] for change in (await apply(typed))["data"]] == ["007", "b"]
    bomb = "a0: &a0 {a: b}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 99}]}}\n" for n in range(6))
    for text, reason in {
        bomb: "with its aliases",
        "[" * 50 + "]" * 50: "nested over 20",
        "a: &a [*a]": "nested over 20",
        "#" * (16 * 2**20 + 1): "over 16 MiB",
        "tenants:\n\t- name: a": "line 2, column 1",
        "a: !!bool maybe": "not valid YAML",
        "- a": "must hold sections",
    }.items():
        assert reason in (await apply(text)).message
