"""Every route, tried by every kind of caller, by key and by cookie. A new route needs a row in `route_table`."""

import json
import re

import pytest
from aiohttp import FormData
from fastapi.routing import iter_route_contexts

from submeter.api.bare import BARE
from submeter.core.jobs import TuningJob
from submeter.core.records import Facts, Tenant
from submeter.core.tuning import Checked, Plan, TuningSpec
from submeter.core.worker import ADAPTER_FILES
from tests.api.route_table import QUERY_PARAMETERS, SAID, TRIES
from tests.support.application import opened_up
from tests.support.batches import line, submit
from tests.support.browser import Browser, signed_in
from tests.support.site import Clock, User, config_for, remote
from tests.support.upstream import HANG, Upstream, says

ROLES = ["user", "manager", "operator"]
CASES = [
    (*route.split(), each) for route, tries in TRIES.items() for each in (tries if isinstance(tries, list) else [tries])
]


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    async with Upstream().running() as upstream:
        upstream.script = lambda body: HANG if "Never end" in str(body) else says("Hi")(body)
        config = config_for(remote(upstream), cache={"mode": "standard", "conversational": True})
        async with opened_up(tmp_path_factory.mktemp("isolation"), config, Clock()) as site:
            site.callers = {("operator", "operator"): [site.operator, await signed_in(site.operator)]}
            for tenant in ("hers", "other"):
                await site.tenant(tenant, limits={"units": 10})
                for role in ROLES[:2]:
                    site.callers[tenant, role] = [key := await site.key(tenant, role=role), await signed_in(key)]
            site.objects = await make_objects(site, site.callers["hers", "manager"][0])
            await make_tuned(site, tmp_path_factory.mktemp("adapter"))
            site.names = site.objects | {"job": "ftjob-hers", "upstream": upstream.url}
            await site.ready()
            site.names["replica"] = (await site.operator.ok("GET", "/admin/replicas?cluster=hers"))["data"][0]["id"]
            yield site


async def make_objects(site, owner):
    for name in ("hers", "hers-spare"):
        await owner.ok("POST", "/admin/clusters", {"name": name, "model": "base"})
        await owner.ok("POST", "/admin/endpoints", {"name": name, "cluster": "hers"})
    await site.key("hers", name="hers-spare")
    batch = await submit(owner, [line("hers", "Never end")])
    talk = (await owner.ok("POST", "/v1/conversations", SAID))["id"]
    return {
        "batch": batch.id,
        "file": batch.input_file_id,
        "dataset": (await owner.sdk.files.create(file=("hers.csv", b"a\nhers\n"), purpose="dataset")).id,
        "conversation": talk,
        "item": (await owner.ok("GET", f"/v1/conversations/{talk}/items"))["first_id"],
        "response": (await owner.ok("POST", "/v1/responses", {"model": "hers", "input": "hers"}))["id"],
        "request": (await owner.ok("POST", "/admin/tenants/hers/limit-requests", {"limit": "units", "units": 11}))[
            "name"
        ],
    }


async def make_tuned(site, folder):
    """A job and two custom models, put straight in the store, since training them would take longer than all this."""

    async def describe(*_):
        return Facts(architecture="Llama", parameters=1, context_tokens=100, license=None, revision=None)

    site.services.registry.describe = describe
    await site.operator.ok("POST", "/admin/models", {"name": "tunable", "source": str(folder)})
    tenant, tuning = site.services.catalog.get(Tenant, "hers"), site.services.tuning
    for name in ADAPTER_FILES:
        (folder / name).write_text("hers")
    base = {"base_model": "tunable", "base_source": str(folder), "base_version": "1"}
    for _ in range(2):
        await tuning.models.add("test", tenant.id, folder, "hers", None, tenant="hers", method="lora", **base)
    plan = Plan(**dict.fromkeys(Plan.__struct_fields__, 1))
    checked = Checked(**dict.fromkeys(Checked.__struct_fields__, 1) | {"plan": plan, "ignored_fields": []})
    texts = dict.fromkeys(("owner", "model", "model_version", "training_file", "suffix"), "hers")
    spec = TuningSpec(source="", data="", work_dir="")
    job = TuningJob(
        id="ftjob-hers", tenant_id=tenant.id, metadata=None, created_at=1, spec=spec, checked=checked, **texts
    )
    job.status = "cancelled"
    await tuning.store.add(job)


async def send(caller, method, template, case, query="", **options):
    def filled(text):
        return re.sub("<(.+?)>", lambda match: caller.site.names[match[1]], text)

    if case.form:
        options["data"] = form = FormData()
        for name, value in case.form.items():
            form.add_field(name, value, filename="upload.txt" if isinstance(value, bytes) else None)
    body = json.loads(filled(json.dumps(case.body)))
    options |= {} if isinstance(caller, Browser) else {"allow_redirects": False}
    return await caller.call(method, filled(case.path or template) + query, body, **options)


async def newest_change(site):
    return (await site.operator.ok("GET", "/admin/audit?limit=1"))["data"][0]["id"]


async def test_the_table_knows_every_route_and_parameter(site):
    routes = iter_route_contexts(site.routes.routes)
    served = {f"{method} {route.path_format}" for route in routes for method in route.methods - {"HEAD"}}
    assert served | {f"POST {path}" for path in BARE} == TRIES.keys()
    operations = [operation for path in site.routes.openapi()["paths"].values() for operation in path.values()]
    parameters = [parameter for operation in operations for parameter in operation.get("parameters", ())]
    assert {parameter["name"] for parameter in parameters if parameter["in"] == "query"} <= QUERY_PARAMETERS


async def test_no_route_serves_without_the_right_role(site):
    left = await signed_in(site.operator)
    await left.at(site).ok("DELETE", "/auth/session")
    before = await newest_change(site)
    for method, template, case in CASES:
        if not case.role:
            assert "hers" not in re.findall(r"\w+", (await send(site.stranger, method, template, case)).text), template
            continue
        for stranger in (site.stranger, User(site, "sk-wrong"), left):
            assert (await send(stranger, method, template, case)).status == 401, (method, template)
        for role in ROLES[: ROLES.index(case.role)]:
            for caller in site.callers["hers", role]:
                assert (await send(caller, method, template, case)).code == (403, "insufficient_role"), (
                    method,
                    template,
                )
        if method != "GET":
            answer = await send(
                site.callers["operator", "operator"][1], method, template, case, headers={"X-CSRF-Token": ""}
            )
            assert answer.code == (403, "csrf_token_invalid"), (method, template)
    assert await newest_change(site) == before


async def test_each_route_serves_its_object_to_its_owner_alone_and_audits_a_change(site):
    for number, (method, template, case) in enumerate(CASES):
        for caller in (*site.callers["other", "user"], *site.callers["other", "manager"]):
            for query in ("", "?tenant=hers") if (method, template) != ("DELETE", "/auth/session") else ():
                answer = await send(caller, method, template, case, query)
                if case.hers:
                    assert answer.status in {400, 403, 404} - {case.served}, (method, template, answer.text)
                elif answer.status < 400:
                    shown = set(re.findall(r"\bhers\b|" + "|".join(site.objects.values()), answer.text))
                    assert not shown, (method, template)
        both = site.callers.get(("operator" if case.role == "operator" else "hers", case.role), [site.stranger] * 2)
        before = await newest_change(site)
        for caller in both if method == "GET" else [both[number % 2]]:
            answer = await send(caller, method, template, case)
            assert answer.status == case.served, (method, template, answer.text)
        assert await newest_change(site) - before == (method != "GET" and case.audited), (method, template)
