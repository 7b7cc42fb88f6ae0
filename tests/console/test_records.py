"""The forms and lists of records."""

import re

from playwright.async_api import expect

from tests.console.tab import MARKUP


async def test_a_form_has_every_field_and_saves_only_what_was_changed(tab, site):
    schemas = (await site.operator.ok("GET", "/openapi.json"))["components"]["schemas"]
    await tab.sign_in(site.operator)
    for title, noun in {"Tenants": "tenant", "Base models": "model", "Prices": "shape", "Clusters": "cluster"}.items():
        await tab.visit(title)
        await tab.open(f"Create {noun}")
        names = await tab.dialog.locator("[name]").evaluate_all("all => all.map(each => each.getAttribute('name'))")
        assert set(names) >= set(schemas[f"{noun.title()}Spec"]["properties"])
        await tab.confirm("Cancel")

    await tab.visit("Endpoints")
    await tab.follow("chat")
    await tab.open("Edit")
    await site.set(keywords="Meanwhile")
    await tab.enter({"Accept batches": False, "Response cache": True, "Lifetime (seconds)": "20.000"})
    tab.refusals.add((400, "/admin/endpoints/chat"))
    await tab.press("Save")
    await expect(tab.dialog.get_by_role("alert")).to_contain_text("not a whole number")
    await expect(tab.dialog.get_by_label("Lifetime (seconds)")).to_be_focused()
    await tab.enter({"Lifetime (seconds)": "20000"})
    await tab.confirm("Save")
    saved = await site.operator.ok("GET", "/admin/endpoints/chat")
    assert (saved["async"], saved["cache"]["ttl_s"], saved["keywords"]) == (False, 20_000, "Meanwhile")

    await tab.visit("Prices")
    await tab.open("Edit prices of base")
    await tab.enter({"Prices": True, "Input": "1234567890.0123456789"})
    await tab.confirm("Save")
    await expect(tab.row("base")).to_contain_text("1,234,567,890.0123456789")
    await tab.open("Edit shape default")
    await tab.enter({"Product": MARKUP})
    await tab.confirm("Save")
    await expect(tab.row("default")).to_contain_text(MARKUP)
    await tab.visit("Audit log")
    await expect(tab.row("shape default").first).to_contain_text(MARKUP)


async def test_a_cluster_is_priced_before_it_is_made_and_deleted_only_when_confirmed(tab, site):
    await site.operator.ok("PATCH", "/admin/shapes/default", {"price_per_hour": "1.5"})
    await site.operator.ok("PATCH", "/admin/models/base", {"chunk_tokens_per_s": 500})
    await tab.sign_in(team := await site.tenant(role="manager", limits={"units": 2}))
    await tab.visit("Clusters")
    await tab.open("Create cluster")
    await tab.enter({"Name": "own", "Scale with demand": True, "Least tokens/s": "500", "Most tokens/s": "1500"})
    await tab.shows("1.50 to 4.50", "This needs 1 more of the limit units")
    await tab.open("Request an increase")
    await expect(tab.dialog.get_by_label("Units", exact=True)).to_have_value("3")
    await tab.confirm("Send the request")
    await tab.enter({"Most tokens/s": "1000"})
    await tab.confirm("Create cluster")
    await tab.is_at("own")
    await tab.shows("500 to 1,000 tokens/s", "Demand and capacity")

    await tab.open("Resize")
    await tab.enter({"Scale with demand": False, "Replicas": "3"})
    await tab.shows("This needs 1 more of the limit units")
    await tab.enter({"Replicas": "2"})
    await tab.confirm("Save")
    await tab.shows("2 of 2")
    await tab.open("Delete")
    await tab.confirm("Keep it")
    assert (await team.ok("GET", "/admin/clusters/own"))["throughput"] is None
    await tab.open("Delete")
    await tab.confirm("Delete")
    await tab.shows("No clusters yet")


async def test_the_operator_reads_tenants_a_page_at_a_time(tab, site):
    await site.operator.ok("POST", "/admin/apply", {"tenants": [{"name": f"team-{n:02}"} for n in range(60)]})
    await tab.sign_in(site.operator)
    for title in ("Usage", "Bills", "Clusters", "Endpoints", "Keys", "Machines", "Limits", "Tenants"):
        await tab.visit(title)
    await expect(tab.row("team-")).to_have_count(50)
    await tab.press("Next")
    await expect(tab.row("team-")).to_have_count(10)
    await tab.enter({"Search tenants": "team-07"})
    await expect(tab.row("team-")).to_have_text([re.compile("team-07")])
    growing = re.compile(r"/admin/(tenants|clusters|endpoints|usage|bill|limits|limit-requests|replicas|audit)(\?|$)")
    assert [url for url in tab.requests if growing.match(url) and "limit=" not in url] == []
