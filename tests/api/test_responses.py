import asyncio
import contextlib
import json
import sqlite3
from itertools import groupby

import openai
import pytest
from alembic import command
from alembic.config import Config
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import create_engine

from submeter.api.blocks import Blocks
from submeter.core.items import fold
from submeter.core.replies import Piece, join
from submeter.core.requests import Message
from submeter.store import room
from submeter.store.conversations import ConversationStore
from submeter.store.database import Database
from tests.support.scripts import forecaster, thinks_and_calls
from tests.support.site import HELLO, eventually
from tests.support.upstream import HANG, delta, says

DAY_S = 86_400


@pytest.fixture
async def team(site, upstream):
    upstream.script = says("Noted")
    return await site.tenant(storage_mb=1)


def respond(user, said="Hello", **fields):
    return user.call("POST", "/v1/responses", {"model": "chat", "input": said, **fields})


def heard(upstream):
    return [message["content"] for message in upstream.bodies[-1]["messages"]]


async def test_events_come_in_order(team, upstream):
    upstream.script = thinks_and_calls
    events = (await respond(team, stream=True)).events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(name, part=True):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = [*item("reasoning_text"), *item("output_text"), *2 * item("function_call_arguments", part=False)]
    names = [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)]
    assert names == ["created", "in_progress", *items, "completed"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == events[-1]["response"][
        "output"
    ]


@given(st.lists(st.tuples(st.sampled_from(["reasoning", "text", 0, 1]), st.text("ab", min_size=1))))
def test_however_fields_interleave_blocks_are_in_turn_and_only_reasoning_is_split(parts):
    pieces = [
        Piece(0, **{to: text})
        if isinstance(to, str)
        else Piece(0, tool_calls=[{"index": to, "function": {"arguments": text}}])
        for to, text in parts
    ]
    blocks = Blocks()
    steps = [*blocks.push(pieces), *blocks.close()]
    for block, (_, run) in zip(blocks.begun, groupby(steps, key=lambda step: step.block), strict=True):
        first, *more, last = run
        assert (first.what, last.what, "".join(step.text for step in more)) == ("begin", "end", block.text)
    (whole,) = join([Piece(0), *pieces])
    texts = {
        kind: [block.text for block in blocks.begun if block.kind == kind] for kind in ("reasoning", "text", "call")
    }
    assert "".join(texts["reasoning"]) == whole.reasoning
    assert texts["text"] == ([whole.text] if whole.text or not parts else [])
    assert sorted(texts["call"]) == sorted(call["function"]["arguments"] for call in whole.tool_calls)


async def test_every_api_shares_the_cache_the_keywords_and_the_bill(site, team, upstream):
    await site.set(cache={"mode": "standard"}, keywords="zephyr")
    await team.chat(max_tokens=9)
    message = {"model": "chat", "max_tokens": 9, "messages": HELLO}
    for answer in (await respond(team, max_output_tokens=9), await team.call("POST", "/v1/messages", message)):
        assert answer.headers["X-Cache"] == "HIT"
    result = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "zephyr"}]}
    assert (await respond(team, [result])).code == (400, "keywords_filter_violation_error")
    assert (len(upstream.bodies), await team.quota(), await site.ledger(team.name, "requests")) == (1, (1, 0), 3)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
async def test_a_disconnect_stops_the_model_and_pays_for_what_it_said(team, upstream, path):
    upstream.script = lambda _: [delta("Half"), HANG]
    body = {"input": "Hello"} if "responses" in path else {"messages": HELLO, "max_tokens": 9}
    async with team.open("POST", path, {"model": "chat", "stream": True, **body}) as response:
        await response.content.readline()
    await eventually(lambda: not upstream.open)
    assert await team.settled() == 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tools"),
        ({"text": {"format": {"type": "grammar"}}}, "text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "input[0].content[0]"),
        ({"input": []}, "input"),
        ({"conversation": "a", "previous_response_id": "b"}, "previous_response_id"),
        ({"n": 2}, "n"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(team, upstream, fields, param):
    answer = await respond(team, **fields)
    assert (answer.status, answer["error"]["param"], upstream.bodies) == (400, param, [])


async def test_a_chain_keeps_its_turns_but_not_its_instructions_and_can_branch(team, upstream):
    first = (await respond(team, "One", instructions="Be brief"))["id"]
    for text in ("Two", "Other"):
        last = (await respond(team, text, previous_response_id=first))["id"]
        assert heard(upstream) == ["One", "Noted", text]
    items = [item async for item in team.sdk.responses.input_items.list(last, limit=2)]
    assert [item.content[0].text for item in items] == ["Other", "Noted", "One"]
    await team.sdk.responses.delete(first)
    assert (await team.call("GET", f"/v1/responses/{last}")).status == 200
    assert "was deleted" in (await respond(team, previous_response_id=last)).message


async def test_a_response_is_its_tenants_alone_and_kept_only_if_stored(site, team):
    unstored, stored = [(await respond(team, store=store))["id"] for store in (False, True)]
    for user, name in ((team, unstored), (await site.tenant(), stored)):
        for method, rest in (("GET", ""), ("GET", "/input_items"), ("DELETE", "")):
            assert (await user.call(method, f"/v1/responses/{name}{rest}")).code == (404, "response_not_found")
        assert (await respond(user, previous_response_id=name)).status == 404


async def test_storage_grows_linearly_and_is_freed(team, clock):
    names = [None]
    for _ in range(10):
        names.append((await respond(team, "a" * 100_000, previous_response_id=names[-1]))["id"])
    full = await respond(team, "a" * 100_000)
    assert full.code == (403, "storage_limit_exceeded") and "store: false" in full.message
    assert (await respond(team, "a" * 100_000, store=False)).status == 200
    await team.sdk.responses.delete(names[-1])
    assert (await respond(team, "a" * 100_000)).status == 200
    clock.now += 30 * DAY_S

    async def swept():
        return (await respond(team, "a" * 1_000_000)).status == 200

    await eventually(swept)


async def test_a_chain_is_erased_30_days_after_its_last_use(team, upstream, clock, tmp_path):
    name = None
    for text in ("A secret", "Second", "Third"):
        name = (await respond(team, text, previous_response_id=name))["id"]
        clock.now += 29 * DAY_S
    assert len(heard(upstream)) == 5
    clock.now += DAY_S
    assert (await respond(team, previous_response_id=name)).status == 404
    await eventually(lambda: not any(b"A secret" in path.read_bytes() for path in tmp_path.glob("submeter.db*")))


async def test_chat_and_responses_share_a_conversation(site, team, upstream):
    await site.set(cache={"mode": "standard", "conversational": True})
    upstream.script, items, name = forecaster, team.sdk.conversations.items, (await team.sdk.conversations.create()).id
    await team.chat("Oslo or Rome?", conversation=name)
    *_, oslo, rome = [item async for item in items.list(name, order="asc", limit=3)]
    await items.delete(rome.id, conversation_id=name)
    result = {"type": "function_call_output", "call_id": oslo.call_id, "output": "Sun"}
    assert (await items.create(name, items=[result])).data[0].output == "Sun"
    reply = await respond(team, [], conversation={"id": name}, instructions="Be brief")
    assert heard(upstream) == ["Be brief", "Oslo or Rome?", "Let me look.", "Sun"]
    assert [call["id"] for call in upstream.bodies[-1]["messages"][2]["tool_calls"]] == ["call_0"]
    assert (await items.retrieve(reply["output"][0]["id"], conversation_id=name)).content[0].text == "Sun"
    await team.chat("Thanks", conversation=name)
    assert heard(upstream) == ["Oslo or Rome?", "Let me look.", "Sun", "Sun", "Thanks"]
    assert name in (await respond(team, previous_response_id=reply["id"])).message
    other, path = await site.tenant(), f"/v1/conversations/{name}/items"
    for method, rest in (("GET", ""), ("POST", ""), ("GET", f"/{oslo.id}"), ("DELETE", f"/{oslo.id}")):
        assert (await other.call(method, path + rest, {"items": HELLO})).status == 404


async def test_a_filtered_turn_leaves_no_trace_in_its_conversation(site, team, upstream):
    await site.set(cache={"mode": "standard", "conversational": True}, keywords="Noted")
    name = (await team.sdk.conversations.create()).id
    assert (await respond(team, conversation=name))["status"] == "incomplete"
    assert (await team.sdk.conversations.items.list(name)).data == []


async def test_items_count_against_the_storage_limit_until_deleted(team):
    path = f"/v1/conversations/{(await team.sdk.conversations.create()).id}/items"
    large = {"items": [{"role": "user", "content": "a" * 600_000}]}
    first = await team.ok("POST", path, large)
    assert (await team.call("POST", path, large)).status == 403
    await team.ok("DELETE", f"{path}/{first['first_id']}")
    assert (await team.call("POST", path, large)).status == 200
    assert (await team.call("POST", path, {"items": [{"role": "user", "content": "\ud800"}]})).status == 400


async def test_an_upgrade_turns_messages_into_items(tmp_path):
    said = [*HELLO, {"role": "assistant", "content": "Wait", "tool_calls": [{"id": "1"}, {"id": "2"}]}]
    engine = create_engine(f"sqlite:///{tmp_path / 'db'}")
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "submeter.store:migrations")
        command.upgrade(config, "0005")
    engine.dispose()
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as old, old:
        old.execute("INSERT INTO conversations VALUES ('talk', 'team', 0, 0, '{}', 0)")
        old.executemany(
            "INSERT INTO messages VALUES (NULL, 'talk', ?)", [(json.dumps(each).encode(),) for each in said]
        )
    with contextlib.closing(Database(f"sqlite:///{tmp_path}/db")) as database:
        items = (await ConversationStore(database, "gateway", lambda: 1).get("team", "talk")).items.values()
    assert len(items) == 4 and fold(items) == [Message(**each) for each in said]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_is_free_once_its_reply_has_ended(site, team, monkeypatch, stream):
    end_turn = ConversationStore.end_turn

    async def slowly(*arguments):
        await asyncio.sleep(0.05)
        await end_turn(*arguments)

    monkeypatch.setattr(ConversationStore, "end_turn", slowly)
    await site.set(cache={"mode": "standard", "conversational": True})
    body = {
        "model": "chat",
        "input": "Hi",
        "stream": stream,
        "conversation": (await team.sdk.conversations.create()).id,
    }
    assert [(await team.call("POST", "/v1/responses", body)).status for _ in range(2)] == [200, 200]


async def test_a_count_at_its_limit_refuses_only_more_of_the_same(site, team, monkeypatch):
    monkeypatch.setattr(room, "MAX_FILES", 1)
    monkeypatch.setattr(room, "MAX_CONVERSATIONS", 1)
    await site.set(cache={"mode": "standard", "conversational": True})
    talk = await team.sdk.conversations.create()
    await team.sdk.files.create(file=("a.txt", b"a"), purpose="user_data")
    assert (await team.sdk.responses.create(model="chat", input="Hi", conversation=talk.id)).status == "completed"
    with pytest.raises(openai.PermissionDeniedError, match="1 conversations"):
        await team.sdk.conversations.create()
    with pytest.raises(openai.PermissionDeniedError, match="1 files"):
        await team.sdk.files.create(file=("b.txt", b"b"), purpose="user_data")
