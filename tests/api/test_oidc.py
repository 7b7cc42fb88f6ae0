import contextlib
import sqlite3

import pytest
from yarl import URL

from tests.support.browser import Browser
from tests.support.provider import Provider
from tests.support.site import config_for, in_process, remote

ADA = "ada@example.com"
TENANTS = [{"name": "a", "groups": {"a-staff": "user", "a-leads": "manager"}}, {"name": "b", "groups": {"b": "user"}}]


@pytest.fixture
async def provider():
    async with Provider().running() as running:
        yield running


@pytest.fixture
async def site(tmp_path, upstream, clock, provider):
    config = config_for(remote(upstream)) | {"tenants": TENANTS}
    async with in_process(tmp_path, config, clock, **provider.settings, SUBMETER_OIDC_OPERATOR_GROUPS="x, ops") as site:
        site.provider = provider
        yield await site.ready()


async def begin(browser, query=""):
    """Returns the address that the provider sends the browser back to."""
    start = await browser.call("GET", f"/auth/oidc{query}")
    async with browser.site.http.get(start.headers["location"], allow_redirects=False) as approval:
        return URL(approval.headers["location"])


async def finish(browser, callback):
    """Returns the error code that the console is given."""
    home = URL((await browser.call("GET", callback.path_qs)).headers["location"])
    assert home.path == "/"
    return home.query.get("error")


async def sign_in(site, groups, query="", **claims):
    site.provider.claims = {"email": ADA, **({"groups": groups} if groups else {}), **claims}
    browser = Browser(site)
    browser.error = await finish(browser, await begin(browser, query))
    session = await browser.call("GET", "/auth/session")
    assert (session.status, len(browser.cookies)) == ((401, 0) if browser.error else (200, 1))
    browser.who = None if browser.error else (session["tenant"], session["role"], session["name"])
    return browser


async def test_groups_give_a_tenant_and_a_role(site):
    assert await site.stranger.ok("GET", "/auth/methods") == {"oidc": True}
    assert (await sign_in(site, ["a-staff", "other"])).who == ("a", "user", ADA)
    assert (await sign_in(site, ["a-staff", "a-leads"], email_verified=False)).who == ("a", "manager", "oidc:u1")
    assert (await sign_in(site, ["b", "ops"])).who == ("operator", "operator", ADA)
    assert (await sign_in(site, ["other"])).error == "no_tenant"
    assert (await sign_in(site, ["a-leads", "b"])).error == "several_tenants"
    assert (await sign_in(site, ["a-leads", "b", "ops"], "?tenant=b")).who == ("b", "user", ADA)
    assert (await sign_in(site, ["b"], "?tenant=operator")).error == "no_tenant"
    site.provider.userinfo = {"groups": "b"}
    assert (await sign_in(site, None)).who == ("b", "user", ADA)


async def test_a_person_is_named_and_keeps_only_the_rights_still_mapped(site, tmp_path):
    lead, operator = await sign_in(site, ["a-staff", "a-leads"]), await sign_in(site, ["ops"])
    assert (await lead.chat()).status == 200
    assert (await lead.ok("POST", "/admin/tenants/a/keys", {}))["expires_at"] is None
    assert (await lead.call("PATCH", "/admin/tenants/a", {"groups": {"more": "manager"}})).status == 403
    await operator.ok("PATCH", "/admin/tenants/a", {"groups": {"a-staff": "user"}})
    log = (await lead.site.operator.ok("GET", "/admin/audit?tenant=a&limit=3"))["data"]
    expected = [(f"operator/{ADA}", "update"), (f"a/{ADA}", "create"), (f"a/{ADA}", "sign-in")]
    assert [(entry["actor"], entry["action"]) for entry in log] == expected
    with contextlib.closing(sqlite3.connect(tmp_path / "submeter.db")) as database:
        assert database.execute("SELECT key FROM ledger").fetchall() == [(ADA,)]

    assert (await lead.ok("GET", "/auth/session"))["role"] == "user"
    await operator.ok("PATCH", "/admin/tenants/a", {"groups": {}})
    assert (await lead.chat()).code == (401, "session_ended")
    other = await sign_in(site, ["b"])
    await operator.ok("DELETE", "/admin/tenants/b")
    await operator.ok("POST", "/admin/tenants", TENANTS[1])
    assert (await other.chat()).status == 401


async def test_a_token_that_is_not_right_is_refused(site, provider):
    for wrong in ({"iss": "https://other.example"}, {"aud": "other"}, {"nonce": "other"}, {"exp": 1}):
        assert (await sign_in(site, ["b"], **wrong)).error == "oidc_refused"
    provider.userinfo = {"sub": "u2", "groups": ["ops"]}
    assert (await sign_in(site, None)).error == "oidc_refused"
    provider.signer = provider.new_key("first")
    assert (await sign_in(site, ["b"])).error == "oidc_refused"
    provider.key = provider.signer = provider.new_key("second")
    assert (await sign_in(site, ["b"])).who


async def test_a_sign_in_ends_only_in_the_browser_that_began_it(site, provider, caplog):
    provider.claims = {"groups": ["b"], "email": ADA}
    first, second = Browser(site), Browser(site)
    callback = await begin(first)
    assert await finish(second, callback) == "oidc_state_invalid"
    own = await begin(second)
    assert await finish(second, callback) == "oidc_state_invalid"
    assert await finish(second.at(site), own.update_query(error="access_denied")) == "oidc_denied"
    assert "(access_denied)" in caplog.text
    assert await finish(second, own.update_query(code=(await begin(Browser(site))).query["code"])) == "oidc_refused"
    copy = first.at(site)
    assert await finish(first, callback) is None
    assert await finish(copy, callback) == "oidc_refused"
    provider.down = True
    assert await finish(second, URL("/auth/oidc")) == "oidc_unavailable"


async def test_another_process_finishes_a_sign_in_and_ends_one_whose_group_is_gone(tmp_path, clock, provider):
    public = provider.settings | {"SUBMETER_PUBLIC_URL": "https://models.example"}
    async with in_process(tmp_path, {}, clock, **public, SUBMETER_OIDC_OPERATOR_GROUPS="ops") as site:
        site.provider = provider
        operator = await sign_in(site, ["ops"])
        callback = await begin(browser := Browser(site))
    assert str(callback.with_query(None)) == "https://models.example/auth/oidc/callback"
    async with in_process(tmp_path, {"tenants": [{"name": "a", "groups": {"ops": "user"}}]}, clock, **public) as site:
        assert await finish(browser.at(site), callback) is None
        assert (await operator.at(site).call("GET", "/auth/session")).status == 401
