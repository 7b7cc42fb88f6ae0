"""What holds for every page."""

import pytest
from playwright.async_api import expect

from tests.console.tab import opened
from tests.support.provider import Provider
from tests.support.site import in_process

SAME_FOR_EVERY_ROLE = {"Playground", "PROMPT", "Embeddings", "API reference", "Files", "Batches", "Fine-tuning"}
FAULTS = """() => [...document.querySelectorAll("a, button, input, select, textarea")]
    .filter((each) => each.checkVisibility() && !each.ariaLabel && !each.labels?.length)
    .filter((each) => !(each.matches("a, button") && each.textContent))
    .map((each) => `No name: ${each.outerHTML}`)
    .concat(document.documentElement.scrollWidth > 360 ? ["Too wide"] : [])"""


async def test_files_are_served_under_a_strict_policy_and_revalidated(site):
    for path in ("/", "/console/main.js"):
        answer = await site.stranger.call("GET", path)
        policy = answer.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert (answer.headers["cache-control"], answer.headers["x-content-type-options"]) == ("no-cache", "nosniff")
        assert (await site.stranger.call("GET", path, headers={"If-None-Match": answer.headers["etag"]})).status == 304
    assert (await site.stranger.call("GET", "/console/site.py")).status == 404


async def test_each_role_can_open_all_that_its_menu_offers_on_a_phone(tab, site):
    await tab.page.set_viewport_size({"width": 360, "height": 740})
    links = tab.page.get_by_role("navigation", name="Main", include_hidden=True).locator("a")
    for user, count in ((await site.tenant(), 10), (await site.tenant(role="manager"), 17), (site.operator, 22)):
        await tab.sign_in(user)
        titles = await links.all_text_contents()
        assert len(titles) == count
        for index, title in enumerate(titles):
            if count > 10 and title in SAME_FOR_EVERY_ROLE:
                continue
            await links.nth(index).dispatch_event("click")
            await tab.is_at(title)
            assert await tab.page.evaluate(FAULTS) == [], title
    await tab.press("Menu")
    await tab.visit("Overview")


async def test_signing_in_and_being_signed_out(tab, site):
    team = await site.tenant(role="manager")
    await tab.page.goto(f"{site.url}/docs")
    await tab.main.get_by_text("/v1/chat/completions", exact=True).click()
    await expect(tab.row("max_tokens").first).to_contain_text("integer")

    await tab.page.goto(f"{site.url}/auth/oidc")
    await expect(tab.page.get_by_role("alert")).to_contain_text("This server has no identity provider")
    await tab.page.goto(f"{site.url}/?error=Call+this+number#/keys")
    await expect(tab.page.get_by_role("alert")).to_have_text("Single sign-on failed. Try again, or sign in with a key.")
    await tab.enter({"API key": "sk-wrong"})
    await tab.press("Sign in")
    await expect(tab.page.get_by_role("alert")).to_contain_text("wrong or revoked")
    await tab.enter({"API key": team.key})
    await tab.press("Sign in")
    await tab.is_at("Keys")
    assert await tab.page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]

    await tab.page.goto(f"{site.url}/#/tenants")
    await tab.shows("This page needs the role of operator")
    await tab.visit("Keys")
    tab.refusals.add((401, f"/admin/tenants/{team.name}/keys"))
    await tab.row("This session").get_by_role("button").click()
    await tab.press("Revoke")
    await tab.shows("Your session has ended")


async def test_single_sign_on_for_a_person_in_two_tenants(chromium, tmp_path, clock):
    config = {"tenants": [{"name": "a", "groups": {"staff": "user"}}, {"name": "b"}]}
    async with (
        Provider().running() as provider,
        in_process(tmp_path, config, clock, **provider.settings) as site,
        opened(chromium, site) as tab,
    ):
        provider.claims = {"email": "ada@example.com", "groups": ["staff"]}
        tab.origins.append(provider.url)
        await tab.sign_in(site.operator)
        await tab.page.goto(f"{site.url}/#/tenants/b")
        await tab.open("Edit")
        await tab.dialog.get_by_role("group", name="Groups").get_by_role("button", name="Add").click()
        await tab.enter({"Entry's name": "staff", "Entry's value": "manager"})
        await tab.confirm("Save")
        await tab.press("Sign out")
        await tab.follow("Use single sign-on")
        await expect(tab.page.get_by_role("alert")).to_contain_text("several tenants")
        await tab.enter({"Tenant": "b"})
        await tab.follow("Use single sign-on")
        await expect(tab.page.get_by_role("banner")).to_contain_text("bada@example.commanager")


async def test_it_works_by_keyboard_alone(tab, site):
    team, keys = await site.tenant(role="manager"), tab.page.keyboard

    async def reach(role, name, key="Tab"):
        target = tab.page.get_by_role(role, name=name, exact=True).last
        for _ in range(50):
            if await target.evaluate("each => each === document.activeElement"):
                return
            await keys.press(key)
        pytest.fail(f"The keyboard does not reach {name}")

    await tab.page.goto(site.url)
    await expect(tab.page.get_by_label("API key")).to_be_focused()
    await keys.insert_text(team.key)
    await keys.press("Enter")
    await expect(tab.page.get_by_role("heading", name="Overview")).to_be_focused()
    await reach("link", "Keys", "Shift+Tab")
    await keys.press("Enter")
    await expect(tab.page.get_by_role("heading", level=1, name="Keys")).to_be_focused()
    await reach("button", "Create key")
    await keys.press("Enter")
    await expect(tab.dialog.get_by_label("Name")).to_be_focused()
    await keys.type("ci\n")
    await tab.shows("Copy it now")
    await keys.press("Escape")
    await expect(tab.page.get_by_role("button", name="Create key")).to_be_focused()
    await reach("button", "Revoke ci")
    await keys.press("Enter")
    await expect(tab.dialog.get_by_role("button", name="Keep it")).to_be_focused()
    await keys.press("Escape")

    await reach("link", "Playground", "Shift+Tab")
    await keys.press("Enter")
    await reach("textbox", "Message")
    await keys.type("Hello\n")
    await tab.shows("128 out")
