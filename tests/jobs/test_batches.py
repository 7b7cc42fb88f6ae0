import asyncio
import json

import openai
import pytest

from tests.support.batches import CHAT, line, reaches, results, submit
from tests.support.site import User, as_command, config_for, eventually, in_process, remote, submeter
from tests.support.upstream import HANG, refuses, words


@pytest.fixture
async def team(site):
    return await site.tenant(requests_per_minute=30)


async def test_every_line_is_answered_in_order_and_charged(site, team):
    batch = await submit(team, map(line, range(600)))
    output, errors = await results(team, batch)
    assert [each["custom_id"] for each in output] == list(map(str, range(600))) and not errors
    assert output[0]["response"]["body"]["choices"][0]["message"]["content"] == " w" * 10
    batch = await team.sdk.batches.retrieve(batch.id)
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (600, 6000)
    assert await team.quota() == (6000, 0) and await site.ledger(team.name, "requests") == 600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_as_windows_saves_it(team, upstream, encoding):
    data = "\r\n".join([line(1, "a\u2028b"), "", line(2, stream=True), ""]).encode(encoding)
    assert len((await results(team, await submit(team, data)))[0]) == 2
    assert "a\u2028b" in [body["messages"][0]["content"] for body in upstream.bodies]


async def test_faults_are_named_by_line_and_nothing_runs(team, upstream):
    batch = await submit(team, [line("a"), "{", line("a"), line("b", url="/v1/embeddings")])
    found = [(error.line, error.code) for error in batch.errors.data]
    assert found == [(2, "invalid_json_line"), (3, "duplicate_custom_id"), (4, "mismatched_url")]
    assert batch.status == "failed" and not upstream.bodies
    assert (await submit(team, [""])).errors.data[0].code == "empty_file"


async def test_a_line_is_refused_as_a_live_request_would_be(site, team):
    await site.set(keywords="Acme")
    await site.operator.ok("POST", "/admin/endpoints", {"name": "private", "cluster": "pool"})
    lines = [line(0), line(1, "Acme"), line(2, model="private"), line(3, n=0), line(4, max_tokens=20_001)]
    output, errors = await results(team, await submit(team, lines))
    assert [each["custom_id"] for each in output] == ["0"]
    assert [each["response"]["status_code"] for each in errors] == [400, 404, 400, 429]


async def test_a_failed_attempt_is_repeated_and_not_charged(team, upstream):
    upstream.script = lambda body: words(body) if len(upstream.bodies) > 1 else refuses(500, "no")
    assert len((await results(team, await submit(team, [line(0)])))[0]) == 1
    assert await team.quota() == (10, 0)


async def test_the_forecast_counts_what_other_batches_have_left_to_do(site):
    team = await site.tenant(daily_tokens=100)
    first = await submit(team, map(line, range(15)))
    await reaches(team, first, lambda state: "reason" in state and state["request_counts"]["completed"] == 10)
    assert "warning" not in first.model_extra | (await submit(team, map(line, range(5)))).model_extra
    assert "your other batches 100 more" in (await submit(team, [line(0)])).warning


async def test_a_spent_allowance_pauses_the_batch_until_the_reset(site, clock):
    team = await site.tenant(daily_tokens=100)
    doomed = await submit(team, map(line, range(21)))
    assert "may not finish" in doomed.warning
    state = await reaches(team, doomed, lambda state: "reason" in state and state["request_counts"]["completed"] == 10)
    assert "2030-06-16T00:00" in state["reason"] and await team.settled() == 100
    clock.set("2030-06-16T00:00Z")
    await reaches(team, doomed, lambda state: state["request_counts"]["completed"] == 20)
    clock.set("2030-06-16T12:00Z")
    output, (unrun,) = await results(team, doomed, "expired")
    assert len(output) == 20 and unrun["error"]["code"] == "batch_expired"
    week = await submit(team, map(line, range(21)), window="168h")
    assert not hasattr(week, "warning")
    await site.operator.ok("PATCH", f"/admin/tenants/{team.name}", {"daily_tokens": 1000})
    await reaches(team, week, "completed")


async def test_cancelling_keeps_what_was_answered(team, upstream):
    upstream.script = lambda body: words(body) if body["messages"][0]["content"] == "quick" else [HANG]
    batch = await submit(team, [line(0, "quick"), line(1), line(2)])
    await reaches(team, batch, lambda state: state["request_counts"]["completed"])
    assert (await team.sdk.batches.cancel(batch.id)).status == "cancelling"
    output, errors = await results(team, batch, "cancelled")
    assert (len(output), len(errors), await team.quota()) == (1, 2, (10, 0))
    await eventually(lambda: not upstream.open)


async def test_async_off_refuses_new_batches_and_lets_accepted_ones_finish(site, team, upstream):
    go = asyncio.Event()
    upstream.script = lambda body: [go, *words(body)]
    accepted = await submit(team, map(line, range(100)))
    await site.set(**{"async": False})
    with pytest.raises(openai.BadRequestError, match="takes no batches"):
        await submit(team, [line(0)])
    go.set()
    assert len((await results(team, accepted))[0]) == 100
    assert [batch.id async for batch in team.sdk.batches.list(limit=1)] == [accepted.id]


async def test_lines_use_only_the_slots_that_live_requests_leave(site, team, upstream):
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"concurrency": 4})
    live, lines = asyncio.Event(), asyncio.Event()
    upstream.script = lambda body: [lines if body["max_tokens"] == 10 else live, *words(body)]
    batch = await submit(team, map(line, range(20)))
    await eventually(lambda: upstream.open == 3)
    chats = asyncio.gather(*(team.chat() for _ in range(4)))
    await eventually(lambda: upstream.open == 7)
    lines.set()
    await reaches(team, batch, lambda state: state["request_counts"]["completed"] == 3)
    assert len(upstream.bodies) == 7
    live.set()
    await chats
    await reaches(team, batch, "completed")


async def test_three_kills_lose_nothing_and_charge_nothing_twice(tmp_path, upstream):
    config, key, stall = config_for(remote(upstream)), None, 0
    upstream.script = lambda body: words(body) if len(upstream.bodies) < stall else [HANG]
    for stall in (400, 1000, 1600, 10**6):
        async with as_command(tmp_path, config) as site:
            if key is None:
                key = (await site.tenant("team", daily_tokens=10**6)).key
                batch = await submit(User(site, key), map(line, range(2000)))
            if stall < 10**6:
                await eventually(lambda stall=stall: len(upstream.bodies) >= stall - 20)
                site.process.kill()
                continue
            output, errors = await results(User(site, key), batch)
            assert [each["custom_id"] for each in output] == list(map(str, range(2000))) and not errors
            generated = sum(each["response"]["body"]["usage"]["completion_tokens"] for each in output)
            assert await site.ledger("team") == generated == (await User(site, key).quota())[0] == 20_000


async def test_embeddings_and_completions_on_real_models(smol):
    team = await smol.tenant()
    bodies = {
        "/v1/embeddings": {"model": "embed", "input": ["a", "b"]},
        "/v1/completions": {"model": "chat", "prompt": "1, 2, 3, " * 100, "max_tokens": 4, "temperature": 0},
    }
    for (url, body), field in zip(bodies.items(), ("data", "choices"), strict=True):
        lines = [json.dumps({"custom_id": str(n), "method": "POST", "url": url, "body": body}) for n in range(3)]
        batch = await submit(team, lines, url)
        live = await team.ok("POST", url, body)
        assert [each["response"]["body"][field] for each in (await results(team, batch))[0]] == [live[field]] * 3


async def test_files_are_paged_private_and_limited(site):
    team, other = await site.tenant(storage_mb=1), await site.tenant()
    made = [await team.sdk.files.create(file=(f"../é{n}.jsonl", b"x" * 300_000), purpose="batch") for n in range(3)]
    assert [file.id async for file in team.sdk.files.list(limit=2, order="asc")] == [file.id for file in made]
    assert (made[0].filename, (await team.sdk.files.content(made[0].id)).content) == ("é0.jsonl", b"x" * 300_000)
    with pytest.raises(openai.PermissionDeniedError, match="limit is 1 MB"):
        await team.sdk.files.create(file=("more", b"x" * 300_000), purpose="batch")
    for method, path in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        assert (await other.call(method, f"/v1/files/{made[0].id}{path}")).status == 404
    assert (await other.call("POST", "/v1/batches", {"input_file_id": made[0].id, "endpoint": CHAT})).status == 404
    assert (await team.sdk.files.delete(made[0].id)).deleted
    await team.sdk.files.create(file=("more", b"x" * 300_000), purpose="batch")


async def test_files_leave_the_disk_when_they_expire_or_their_tenant_goes(tmp_path, upstream, clock):
    upstream.script = lambda _: [HANG]
    async with in_process(tmp_path, config_for(remote(upstream)), clock) as site:
        staying, leaving = await site.tenant(), await site.tenant()
        expiry = {"anchor": "created_at", "seconds": 3600}
        await staying.sdk.files.create(file=("a", b"a"), purpose="batch", expires_after=expiry)
        kept = await staying.sdk.files.create(file=("b", b"b"), purpose="batch")
        await submit(leaving, [line(0)])
        await site.operator.ok("DELETE", f"/admin/tenants/{leaving.name}")
        clock.now += 3600
        await eventually(lambda: [path.name for path in (tmp_path / "files").glob("file-*")] == [kept.id])
        await eventually(lambda: not upstream.open)


async def test_the_command_submits_waits_and_downloads(site, team, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join([line(1), line(2, model="nope")]))
    run = ["--url", site.url, "--key", team.key, "batch"]
    status, printed = await submeter(*run, "submit", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert status == 1 and "1 of 2 lines failed" in printed
    ids = [json.loads((tmp_path / name).read_text())["custom_id"] for name in ("out.jsonl", "out.errors.jsonl")]
    assert ids == ["1", "2"] and "completed" in (await submeter(*run, "watch", printed.split()[0]))[1]


async def test_a_batch_that_waits_for_room_reserves_nothing_and_holds_up_no_query(site, team, upstream):
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"concurrency": 4})
    upstream.script = lambda body: [HANG] if body["max_tokens"] == 1 else words(body)
    chats = asyncio.gather(*(site.operator.chat(max_tokens=1) for _ in range(3)))
    await eventually(lambda: upstream.open == 3)
    batch = await submit(team, [line(n, max_tokens=2000) for n in range(10)])
    assert (await team.call("POST", "/v1/prompt", {"query": "PROMPT 'Hi'"})).status == 200
    assert await team.quota() == (128, 0)
    chats.cancel()
    await asyncio.gather(chats, return_exceptions=True)
    await reaches(team, batch, lambda state: state["request_counts"]["completed"])
