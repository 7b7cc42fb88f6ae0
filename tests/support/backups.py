"""An installation with some of everything in it, and all that its users can see of it."""

import asyncio
import contextlib
import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace

from submeter.settings import Settings
from submeter.store.backup import restoring, saving
from tests.support.batches import line, reaches, results, submit
from tests.support.site import User, config_for, remote
from tests.support.upstream import HANG, words

ODD = "NUL \0, escape \x01\x02, 雪"
LINES = 4


def config(upstream):
    made = config_for(remote(upstream), cache={"mode": "standard", "conversational": True})
    made["clusters"].append({"name": "own", "model": "base", "tenant": "team"})
    return made | {
        "shapes": [{"name": "default", "price_per_hour": 3600, "memory_gb": 0}],
        "tenants": [{"name": "team", "limits": {"units": 4}}],
    }


def _where(data_dir, environment):
    settings = Settings(data_dir, data_dir, environment)
    return settings.database_url, settings.files_url


def back_up(data_dir, archive, **environment):
    with archive.open("wb") as output, tempfile.TemporaryDirectory() as scratch:
        return saving.save(*_where(data_dir, environment), output, Path(scratch))


def restore(archive, data_dir, **environment):
    data_dir.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        return restoring.restore(archive, *_where(data_dir, environment), Path(scratch))


async def fill(site, upstream, clock):
    """One line of a batch is left hanging, with its reservation."""
    upstream.script = lambda body: HANG if body["messages"][-1]["content"] == "last" else words(body)
    team = await site.key("team", role="manager")
    revoked = await site.key("team", name="revoked")
    await team.ok("DELETE", "/admin/tenants/team/keys/revoked")
    assert (await team.chat(ODD, max_tokens=3)).status == 200
    talk = await team.ok("POST", "/v1/conversations", {"metadata": {"note": ODD}})
    body = {"model": "chat", "input": ODD, "conversation": talk["id"], "max_output_tokens": 16}
    response = await team.ok("POST", "/v1/responses", body)
    await team.sdk.files.create(file=("fruit.csv", b"name\napple\npear\n"), purpose="dataset")
    await team.sdk.files.create(file=("empty", b""), purpose="user_data")
    await results(team, await submit(team, [line("done")]))
    batch = await submit(team, [*(line(f"{ODD}{n}", str(n)) for n in range(LINES - 1)), line("last", "last")])
    await reaches(team, batch, lambda state: state["request_counts"]["completed"] == LINES - 1)
    clock.now += 100
    await site.operator.ok("DELETE", "/admin/clusters/own")
    return SimpleNamespace(key=team.key, revoked=revoked.key, talk=talk["id"], response=response["id"], batch=batch)


async def survey(site, made):
    team = User(site, made.key)
    paths = ["/v1/files", "/v1/batches", "/v1/custom-models", f"/v1/responses/{made.response}", "/admin/bill"]
    paths += [f"/v1/conversations/{made.talk}", f"/v1/conversations/{made.talk}/items", "/admin/tenants/team/keys"]
    seen = {path: await team.ok("GET", path) for path in [*paths, "/admin/audit", "/admin/usage"]}
    contents = [f"/v1/files/{file['id']}/content" for file in seen["/v1/files"]["data"]]
    models = seen["/v1/custom-models"]["data"]
    contents += [f"/v1/custom-models/{model['name']}/files/adapter_model.safetensors" for model in models]
    for path in contents:
        async with team.open("GET", path, raise_for_status=True) as response:
            seen[path] = await response.read()
    assert seen["/admin/bill"]["data"] and seen["/admin/audit"]["data"] and seen["/admin/usage"]["data"]
    return seen | {"used": (await team.quota())[0], "revoked": (await User(site, made.revoked).chat()).status}


@contextlib.asynccontextmanager
async def busy(site):
    """Another tenant asks, uploads and deletes without a pause. Each of its files holds its own name."""
    user, going = await site.tenant("busy", daily_tokens=10**9, requests_per_minute=10**6), True
    files = user.sdk.files

    async def upload(name):
        return (await files.create(file=(str(name), str(name).encode()), purpose="user_data")).id

    async def churn(old):
        for number in itertools.takewhile(lambda _: going, itertools.count(1)):
            assert (await user.chat(str(number), max_tokens=1)).status == 200
            new = await upload(number)
            await files.delete(old)
            old = new

    task = asyncio.create_task(churn(await upload(0)))
    try:
        yield user.key
    finally:
        going = False
        await task


async def check_busy(site, key):
    user = User(site, key)
    files = (await user.ok("GET", "/v1/files"))["data"]
    assert files and [(await user.call("GET", f"/v1/files/{each['id']}/content")).text for each in files] == [
        each["filename"] for each in files
    ]
    assert await user.quota() == (await site.ledger("busy", "allowance_tokens"), 0)


async def check_it_goes_on(site, upstream, made):
    """Call it once the hanging line can be answered. What is numbered by the database takes new rows."""
    team = User(site, made.key)
    answered, failed = await results(team, made.batch)
    assert [each["custom_id"] for each in answered] == [*(f"{ODD}{n}" for n in range(LINES - 1)), "last"] and not failed
    await team.settled()
    asked = len(upstream.bodies)
    assert (await team.chat(ODD, max_tokens=3)).status == 200 and len(upstream.bodies) == asked
    for _ in range(2):
        assert (await team.chat("new", max_tokens=3)).status == 200 and len(upstream.bodies) == asked + 1
    await team.ok("POST", "/v1/responses", {"model": "chat", "input": "more", "conversation": made.talk})
    assert upstream.bodies[-1]["messages"][0]["content"] == ODD
    await site.tenant()
