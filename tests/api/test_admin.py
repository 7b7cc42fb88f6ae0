import asyncio
import re

import pytest

from tests.support.site import User, eventually
from tests.support.upstream import words


async def test_a_record_is_created_read_changed_and_deleted(site):
    operator = site.operator
    created = await operator.ok("POST", "/admin/tenants", {"name": "a"})
    assert (created["daily_tokens"], created["timezone"], created["weight"]) == (20_000, "UTC", 1)
    assert (await operator.call("POST", "/admin/tenants", {"name": "a"})).status == 409
    changed = await operator.ok("PATCH", "/admin/tenants/a", {"weight": 2})
    await operator.ok("PATCH", "/admin/tenants/a", {})
    assert (await operator.ok("GET", "/admin/tenants"))["data"] == [changed] == [created | {"weight": 2}]
    await operator.ok("DELETE", "/admin/tenants/a")
    assert (await operator.call("GET", "/admin/tenants/a")).status == 404


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "tenants", {"name": "a", "timezone": "Mars/Olympus"}, 400, "`timezone`"),
        ("POST", "tenants", {"name": "a", "daily_token": 1}, 400, "`daily_token`: unknown field"),
        ("POST", "tenants", {"name": "a\r\nb"}, 400, "`name`"),
        ("POST", "tenants", {"name": "a", "daily_tokens": "20.000"}, 400, "not a whole number"),
        ("POST", "apply?prune=true", {}, 400, "would delete everything"),
        ("POST", "tenants", {"name": "operator"}, 409, "reserved"),
        ("POST", "clusters", {"name": "a", "model": "nope"}, 400, "needs the model `nope`"),
        ("POST", "models", {"name": "a", "source": "x", "engine": "remote"}, 400, "needs a `url`"),
        ("POST", "models", {"name": "a", "source": "/no/such/folder"}, 400, "config.json"),
        ("POST", "endpoints", {"name": "a", "cluster": "pool", "model": "other"}, 409, "must match"),
        ("PATCH", "models/base", {"precision": "exact"}, 400, "engine: builtin"),
        ("PATCH", "clusters/pool", {"replicas": None}, 400, "`replicas`"),
        ("PATCH", "endpoints/chat", {"name": "other"}, 400, "renamed"),
        ("DELETE", "models/base", None, 409, "cluster `pool` uses"),
    ],
)
async def test_a_bad_write_says_why(site, method, path, body, status, says):
    answer = await site.operator.call(method, f"/admin/{path}", body)
    assert answer.status == status and says in answer.message


async def test_an_endpoint_holds_at_once_and_only_a_shared_one_serves_tenants(site):
    team = await site.tenant()
    await site.operator.ok("POST", "/admin/endpoints", {"name": "org/draft", "cluster": "pool"})
    assert (await team.chat(model="org/draft")).status == 404
    assert [model.id async for model in team.sdk.models.list()] == ["chat"]
    assert (await site.operator.chat(model="org/draft", max_tokens=1)).status == 200
    await site.operator.ok("PATCH", "/admin/endpoints/org/draft", {"shared": True})
    assert (await team.chat(model="org/draft")).status == 200
    assert (await team.sdk.models.retrieve("org/draft")).context_tokens == 8192


async def test_a_reply_under_way_outlives_its_cluster(site, upstream):
    team, gate = await site.tenant(), asyncio.Event()
    upstream.script = lambda body: [gate, *words(body)]
    call = asyncio.create_task(team.chat())
    await eventually(lambda: upstream.open)
    await site.operator.ok("POST", "/admin/apply?prune=true", {"tenants": [{"name": "kept"}]})
    gate.set()
    assert (await call).status == 200


async def test_keys_are_shown_once_expire_and_are_revoked(site, clock, tmp_path):
    manager = await site.tenant("a", role="manager")
    made = await manager.ok("POST", "/admin/tenants/a/keys", {"name": "app", "expires_at": "2030-06-16T00:00Z"})
    user = User(site, made["key"])
    assert (await user.chat()).status == 200
    assert not re.search("sk-|digest", (await manager.call("GET", "/admin/tenants/a/keys")).text)
    assert not any(user.key.encode() in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    clock.now += 86_400
    assert "expired" in (await user.chat()).message
    await manager.ok("DELETE", "/admin/tenants/a/keys/app")
    assert "revoked" in (await user.chat()).message


async def test_a_new_tenant_inherits_nothing_from_a_deleted_one(site):
    old = await site.tenant("a")
    await old.chat()
    await site.operator.ok("DELETE", "/admin/tenants/a")
    new = await site.tenant("a", role="manager")
    assert (await old.chat()).status == 401
    assert (await new.quota(), (await new.ok("GET", "/admin/usage"))["data"]) == ((0, 0), [])


async def test_every_route_needs_the_right_key(site):
    user, manager = await site.tenant("other"), await site.tenant("own", role="manager")
    await user.chat()
    routes = (await site.stranger.ok("GET", "/openapi.json"))["paths"]
    guarded = [(method, path) for path in routes if path.startswith(("/v1", "/admin")) for method in routes[path]]
    assert len(guarded) > 25
    for method, template in guarded:
        name = {"tenants": "other", "models": "base", "clusters": "pool"}.get(template.split("/")[2], "chat")
        path, body = (
            re.sub("{.+?}", name, template.replace("{verdict}", "approve")),
            {} if method in ("post", "patch") else None,
        )
        assert (await site.stranger.call(method, path, body)).status == 401, path
        if path.startswith("/admin"):
            assert (await user.call(method, path, body)).status == 403, path
            answer = await manager.call(method, path, body)
            public = method == "get" and "other" not in answer.text and "its-name" not in answer.text
            assert answer.status in (400, 403, 404) or public, path
    assert (await manager.call("GET", "/admin/usage?tenant=other")).status == 404
    assert (await manager.call("PATCH", "/admin/tenants/own", {"daily_tokens": 10**9})).status == 403


async def test_a_key_cannot_make_one_that_outlasts_it(site):
    await site.tenant("a")
    manager = await site.key("a", role="manager", expires_at="2030-07-01T00:00Z")
    assert (await manager.ok("POST", "/admin/tenants/a/keys", {}))["expires_at"] == "2030-07-01T00:00:00Z"
    for expiry, status in (("2031-01-01T00:00Z", 403), ("2030-01-01T00:00Z", 400)):
        assert (await manager.call("POST", "/admin/tenants/a/keys", {"expires_at": expiry})).status == status
