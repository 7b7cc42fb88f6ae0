import re

import pytest
from aiohttp import FormData

from submeter.core.errors import InvalidRequest
from submeter.settings import Settings
from submeter.store import sessions
from tests.support.browser import Browser, signed_in
from tests.support.site import ADMIN, in_process, submeter


async def test_a_cookie_stands_for_its_key_until_sign_out(site, clock, tmp_path):
    await site.tenant("a")
    browser = await signed_in(await site.key("a", name="laptop", role="manager"))
    session = await browser.ok("GET", "/auth/session")
    who = {"tenant": "a", "role": "manager", "name": "laptop"}
    assert session == who | {"csrf_token": browser.csrf, "expires_at": clock.now + 12 * 3600}
    assert (await browser.chat(max_tokens=3, headers={"Authorization": "Basic cHJveHk="})).status == 200
    assert await site.ledger("a") == 3
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("submeter.db*"))
    assert b"laptop" in stored
    assert not any(secret.encode() in stored for secret in (browser.csrf, *browser.cookies.values()))

    copy = browser.at(site)
    assert (await browser.ok("DELETE", "/auth/session"), browser.cookies) == ({"deleted": True}, {})
    assert (await copy.call("GET", "/v1/quota")).code == (401, "session_ended")
    assert (await browser.call("GET", "/auth/session")).code == (401, "not_signed_in")
    for key in ("sk-wrong", " ", "\ud800"):
        assert (await browser.call("POST", "/auth/session", {"key": key})).code == (401, "invalid_api_key")


async def test_another_site_can_neither_use_a_session_nor_start_one(site):
    browser, other = await signed_in(site.operator), await signed_in(site.operator)
    for token in (None, other.csrf, "é"):
        for method, path in (("POST", "/admin/tenants"), ("POST", "/v1/completions"), ("DELETE", "/auth/session")):
            answer = await browser.call(method, path, {"name": "a"}, headers={"X-CSRF-Token": token})
            assert answer.code == (403, "csrf_token_invalid")
    assert (await browser.call("GET", "/v1/quota", headers={"Authorization": "Bearer sk-wrong"})).status == 401

    for headers, status in (
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": site.url}, 403),
        ({"Origin": site.url}, 200),
    ):
        assert (await Browser(site).call("POST", "/auth/session", {"key": ADMIN}, headers=headers)).status == status
    assert (await Browser(site).call("POST", "/auth/session", data=f'{{"key": "{ADMIN}"}}')).status == 400
    proxied = {"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}
    assert (
        "Secure" in (await other.call("POST", "/auth/session", {"key": ADMIN}, headers=proxied)).headers["set-cookie"]
    )


async def test_a_session_ends_with_its_key_its_tenant_or_its_time(site, clock, monkeypatch):
    for name in "ab":
        await site.tenant(name)
    holders = [site.key("a", name="k"), site.key("b"), site.key("a", expires_at="2030-06-15T13:00Z"), site.key("a")]
    browsers = [await signed_in(await holder) for holder in holders]

    async def alive():
        return [(await browser.call("GET", "/v1/quota")).status == 200 for browser in browsers]

    await site.operator.ok("DELETE", "/admin/tenants/a/keys/k")
    await site.key("a", name="k")
    assert await alive() == [False, True, True, True]
    await site.operator.ok("DELETE", "/admin/tenants/b")
    assert await alive() == [False, False, True, True]
    clock.now += 3600
    assert await alive() == [False, False, False, True]
    clock.now += 11 * 3600
    assert await alive() == [False] * 4

    monkeypatch.setattr(sessions, "MAX_PER_HOLDER", 2)
    browsers.clear()
    for _ in range(3):
        clock.now += 1
        browsers.append(await signed_in(site.operator))
    assert await alive() == [False, True, True]
    browsers.append(browsers[2].at(site))
    await browsers[2].ok("POST", "/auth/session", {"key": (await site.key("a")).key})
    assert await alive() == [False, True, True, False]


async def test_only_the_key_behind_a_session_bounds_the_keys_that_it_makes(site):
    await site.tenant("a")
    for expiry in (None, "2030-07-01T00:00:00Z"):
        browser = await signed_in(await site.key("a", role="manager", expires_at=expiry))
        assert (await browser.ok("POST", "/admin/tenants/a/keys", {}))["expires_at"] == expiry


async def test_a_session_outlives_its_process_but_not_the_operators_key(tmp_path, clock):
    public = {"SUBMETER_PUBLIC_URL": "https://Models.example:443/"}
    async with in_process(tmp_path, {}, clock, **public) as site:
        browser = Browser(site)
        answer = await browser.call(
            "POST", "/auth/session", {"key": ADMIN}, headers={"Origin": "https://models.example"}
        )
    cookie, *attributes = answer.headers["set-cookie"].split("; ")
    assert cookie.startswith("__Host-")
    assert set(attributes) == {"HttpOnly", "Max-Age=43200", "Path=/", "SameSite=strict", "Secure"}
    for key, status in ((ADMIN, 200), ("sk-another-operator", 401)):
        async with in_process(tmp_path, {}, clock, **public, SUBMETER_ADMIN_KEY=key) as site:
            assert (await browser.at(site).call("POST", "/admin/tenants", {"name": "a"})).status == status


async def test_an_operator_key_that_could_be_guessed_is_refused(tmp_path):
    (tmp_path / "admin.key").write_text("changeme\n")
    status, printed = await submeter("serve", "--port", 0, "--data-dir", tmp_path)
    assert (status, "at least 16 random characters" in " ".join(printed.split())) == (1, True)


async def test_no_answer_can_run_as_a_page(site):
    form = FormData({"purpose": "user_data"})
    form.add_field("file", b"<script>1</script>", filename="page.html")
    file = await site.operator.ok("POST", "/v1/files", data=form)
    private = [
        await site.operator.call("GET", f"/v1/files/{file['id']}/content"),
        await site.stranger.call("GET", "/v1/<b>"),
        await site.stranger.call("POST", "/auth/session", {"key": ADMIN}),
        docs := await Browser(site).call("GET", "/docs"),
    ]
    for answer in (*private, await site.operator.chat(), await site.operator.chat(model="<b>")):
        assert answer.headers.getall("x-content-type-options") == ["nosniff"]
        assert "sandbox" in answer.headers["content-security-policy"]
        assert len(answer.headers.getall("x-request-id")) == 1
    assert {answer.headers["cache-control"] for answer in private} == {"no-store"}
    assert docs.headers["location"] == "/#/api"

    document = await site.stranger.call("GET", "/openapi.json")
    schemas = document["components"]["schemas"]
    assert "post" in document["paths"]["/v1/messages"]
    assert set(re.findall('"#/components/schemas/(.+?)"', document.text)) <= schemas.keys()
    assert schemas["v1.ChatRequest"]["properties"].keys() & {"messages", "cache_salt"} == {"messages"}


@pytest.mark.parametrize(
    ("setting", "given"),
    [
        ("public_url", {"public_url": "models.example"}),
        ("public_url", {"public_url": "https://models.example/submeter"}),
        ("session_s", {"session_hours": 0}),
        ("oidc", {"oidc_issuer": "https://id.example"}),
        ("oidc", {"oidc_issuer": "http://id.example", "oidc_client_id": "submeter"}),
        ("json_logs", {"log_format": "xml"}),
    ],
)
def test_a_bad_setting_is_named(setting, given):
    with pytest.raises(InvalidRequest, match=f"SUBMETER_{next(iter(given)).upper()}"):
        getattr(Settings.read(**given), setting)
