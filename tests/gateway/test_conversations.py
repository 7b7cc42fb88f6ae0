import asyncio

import pytest

from tests.support.batches import line, reaches, submit
from tests.support.site import eventually
from tests.support.upstream import HANG, delta, refuses, says, words


@pytest.fixture
async def team(site, upstream):
    upstream.script = says("Noted")
    await site.set(cache={"mode": "standard", "conversational": True})
    return await site.tenant()


async def begin(team, **fields):
    return (await team.sdk.conversations.create(**fields)).id


def heard(upstream):
    return [message["content"] for message in upstream.bodies[-1]["messages"]]


async def test_the_server_supplies_the_history_and_turns_are_cached(team, upstream):
    for expected in ("MISS", "HIT"):
        name = await begin(team, items=[{"role": "system", "content": "Be brief"}])
        for text in ("The Nile", "How long is it?"):
            assert (await team.chat(text, conversation=name)).headers["X-Cache"] == expected
    assert heard(upstream) == ["Be brief", "The Nile", "Noted", "How long is it?"]
    assert "conversation" not in upstream.bodies[-1]


async def test_a_failed_turn_leaves_no_trace_and_turns_do_not_overlap(team, upstream):
    name, upstream.script = await begin(team), lambda _: refuses(500, "no")
    assert (await team.chat("Lost", conversation=name)).status == 502
    upstream.script = lambda body: [next(iter(says("Half")(body))), HANG]
    async with team.stream(conversation=name):
        assert (await team.chat("Rival", conversation=name)).status == 409
    await team.settled()
    upstream.script = says("Noted")
    await team.chat("Kept", conversation=name)
    assert heard(upstream) == ["Kept"]


async def test_history_outlives_the_ttl_and_expires_30_days_after_its_last_use(team, upstream, clock, tmp_path):
    name = await begin(team)
    for text in ("A secret", "Second", "Third"):
        await team.chat(text, conversation=name)
        clock.now += 29 * 86_400
    assert len(heard(upstream)) == 5 and upstream.bodies[0]["cache_salt"] != upstream.bodies[1]["cache_salt"]
    clock.now += 86_400
    assert (await team.chat(conversation=name)).code == (404, "conversation_not_found")
    await eventually(lambda: not any(b"A secret" in path.read_bytes() for path in tmp_path.glob("submeter.db*")))


async def test_a_conversation_is_its_tenants_alone(site, team):
    name, other = await begin(team, metadata={"a": "1"}), await site.tenant()
    for method in ("GET", "POST", "DELETE"):
        assert (await other.call(method, f"/v1/conversations/{name}", {})).status == 404
    assert (await other.chat(conversation=name)).status == 404
    assert (await team.sdk.conversations.update(name, metadata={"b": "2"})).metadata == {"b": "2"}
    assert (await team.sdk.conversations.delete(name)).deleted
    assert (await team.chat(conversation=name)).status == 404


async def test_the_endpoint_must_allow_it(site, team):
    name = await begin(team)
    await site.set(cache=None)
    assert "conversational: true" in (await team.chat(conversation=name)).message


async def test_histories_count_against_the_storage_limit(site, team):
    await site.operator.ok("PATCH", f"/admin/tenants/{team.name}", {"storage_mb": 1})
    name = await begin(team)
    assert [(await team.chat("a" * 600_000, conversation=name)).status for _ in range(3)] == [200, 200, 403]


@pytest.mark.parametrize("events", [[delta("A"), "[DONE]"], [delta("A", finish="eos")], [*map(delta, "AB"), HANG]])
async def test_a_turn_that_was_answered_is_kept_however_the_model_ended_it(team, upstream, events):
    name, upstream.script = await begin(team), lambda _: events
    assert (await team.chat("First", conversation=name, max_tokens=1)).said[0] == "A"
    await team.chat("Second", conversation=name, max_tokens=1)
    assert heard(upstream) == ["First", "A", "Second"]


async def test_naming_a_batch_as_a_conversation_does_not_waive_its_charge(site, team, upstream):
    go_on = asyncio.Event()
    upstream.script = lambda body: [go_on, *words(body)]
    batch = await submit(team, [line(1)])
    await eventually(lambda: upstream.open)
    for user in (await site.tenant(), team):
        assert (await user.chat(conversation=batch.id)).status == 404
    go_on.set()
    await reaches(team, batch, "completed")
    assert await team.settled() == 10
