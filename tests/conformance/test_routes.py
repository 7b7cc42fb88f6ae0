import json
import os
from pathlib import Path

import aiohttp
import pytest

from tests.conformance.schema import Checked, Schema
from tests.support.batches import CHAT, line
from tests.support.scripts import CITY, breaks_off, ends, lengths, thinks_and_calls
from tests.support.site import HELLO, as_command, config_for, eventually, in_process, remote, with_embedder
from tests.support.upstream import HANG, delta, refuses, says, words

pytestmark = pytest.mark.skipif("OPENAI_SCHEMA" not in os.environ, reason="run `python -m tests.conformance PATH`")
ASKED = {
    "/chat/completions": {"model": "chat", "messages": HELLO, "max_tokens": 20},
    "/completions": {"model": "chat", "prompt": "Hello", "max_tokens": 20},
    "/responses": {"model": "chat", "input": "Hello", "max_output_tokens": 20},
}
ITEMS = [
    {"role": "developer", "content": "Be brief"},
    {
        "role": "user",
        "content": [
            {"type": "input_text", "text": "Where?"},
            {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
            {"type": "input_file", "file_data": "data:application/pdf;base64,AAAA", "filename": "a.pdf"},
        ],
    },
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"role": "assistant", "content": "Wait"},
    {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Sun"},
]


def scored(body):
    entry, event = {"token": "Yes", "logprob": -0.5, "bytes": [89, 101, 115]}, delta("Yes")
    event["choices"][0]["logprobs"] = {"content": [entry | {"top_logprobs": [entry]}]}
    return ends(event)(body)


@pytest.fixture(scope="session")
def schema():
    return Schema(Path(os.environ["OPENAI_SCHEMA"]))


@pytest.fixture
async def site(tmp_path, upstream, clock):
    config = config_for(remote(upstream), keywords="zephyr", cache={"mode": "standard", "conversational": True})
    async with in_process(tmp_path, with_embedder(config, remote(upstream)), clock) as running:
        yield await running.ready()


@pytest.fixture
async def call(site, schema):
    return Checked(await site.tenant(), schema)


async def upload(call, text, purpose, name="rows.jsonl", **fields):
    form = aiohttp.FormData({"purpose": purpose, **fields})
    form.add_field("file", text.encode(), filename=name)
    return (await call("POST", "/files", data=form))["id"]


def reaches(call, path, status):
    async def reached():
        answer = await call("GET", path)
        assert status == "failed" or answer["status"] != "failed", answer.text
        return answer["status"] == status and answer

    return eventually(reached, 300)


def test_the_check_can_fail(schema):
    with pytest.raises(AssertionError, match="required"):
        schema.check({"id": "resp_1"}, "Response")


@pytest.mark.parametrize("path", ASKED)
async def test_replies_and_streams(call, upstream, path):
    scripts = [says("The ", "Nile"), says(), words, says("A ", "zephyr", "."), scored]
    scripts += [] if path == "/completions" else [thinks_and_calls, ends(delta(refusal="No"))]
    streamed = {"stream": True} | ({} if path == "/responses" else {"stream_options": {"include_usage": True}})
    for number, upstream.script in enumerate(scripts):
        for way in (streamed, {}, streamed):  # The later ones come from the cache.
            await call("POST", path, ASKED[path] | way | {"user": str(number)})
    upstream.script = breaks_off
    assert any("error" in event for event in (await call("POST", path, ASKED[path] | streamed)).events)


@pytest.mark.parametrize("path", ASKED)
async def test_errors(call, site, schema, upstream, path):
    await Checked(site.stranger, schema)("POST", path, ASKED[path], 401)
    await Checked(await site.tenant(daily_tokens=1), schema)("POST", path, ASKED[path], 429)
    await call("POST", path, ASKED[path] | {"model": "absent"}, 404)
    await call("POST", path, ASKED[path] | {"unknown": 1}, 400)
    await call("PUT", path, status=404)
    upstream.script = lambda _: refuses(500, "no")
    await call("POST", path, ASKED[path], 502)


async def test_errors_of_the_other_routes(call):
    kinds = ("models", "files", "batches", "responses", "conversations", "fine_tuning/jobs")
    for path in (f"/{kind}/absent" for kind in kinds):
        await call("GET", path, status=404)
    for path in ("/embeddings", "/files", "/batches", "/conversations", "/fine_tuning/jobs", "/prompt"):
        await call("POST", path, {"unknown": 1}, 400)
    await call("DELETE", "/batches/absent", status=405)
    await call("GET", "/files?limit=0", status=400)


async def test_models_and_embeddings(call, upstream):
    upstream.script = lengths
    assert len((await call("GET", "/models"))["data"]) == 2
    await call("GET", "/models/chat")
    await call("POST", "/embeddings", {"model": "embed", "input": ["a", "b"]})


async def test_stored_responses(call, upstream):
    upstream.script = thinks_and_calls
    fields = {
        "input": ITEMS,
        "instructions": "Be kind",
        "tools": [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "function", "name": "time"}],
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "metadata": {"a": "1"},
    }
    first = (await call("POST", "/responses", ASKED["/responses"] | fields))["id"]
    second = (await call("POST", "/responses", ASKED["/responses"] | {"previous_response_id": first}))["id"]
    await call("GET", f"/responses/{first}")
    assert len((await call("GET", f"/responses/{second}/input_items"))["data"]) == 11
    await call("DELETE", f"/responses/{second}")


async def test_conversations(call, upstream):
    upstream.script = thinks_and_calls
    name = (await call("POST", "/conversations", {"items": HELLO}))["id"]
    path = f"/conversations/{name}"
    item = (await call("POST", f"{path}/items", {"items": ITEMS}))["first_id"]
    for route in ("/responses", "/chat/completions"):
        await call("POST", route, ASKED[route] | {"conversation": name})
    await call("POST", path, {"metadata": {"a": "1"}})
    await call("GET", f"{path}/items")
    for each in (f"{path}/items/{item}", path):
        await call("GET", each)
        await call("DELETE", each)


async def test_files(call):
    await call("GET", "/files")
    await upload(call, "a,b\n1,2\n", "dataset", "rows.csv")
    name = await upload(call, "Hello", "user_data", "a.txt", **{"expires_after[seconds]": "3600"})
    assert len((await call("GET", "/files"))["data"]) == 2
    assert (await call.user.call("GET", f"/v1/files/{name}/content")).text == "Hello"
    await call("GET", f"/files/{name}")
    await call("DELETE", f"/files/{name}")


async def test_batches(call, schema, upstream):
    async def submit(*lines):
        file = await upload(call, "\n".join(lines), "batch")
        order = {"input_file_id": file, "endpoint": CHAT, "completion_window": "24h"}
        return f"/batches/{(await call('POST', '/batches', order))['id']}"

    done = await reaches(call, await submit(line(1), line(2, "zephyr")), "completed")
    for kind, shape in (("output_file_id", "CreateChatCompletionResponse"), ("error_file_id", "ErrorResponse")):
        await call("GET", f"/files/{done[kind]}")
        answer = await call.user.call("GET", f"/v1/files/{done[kind]}/content")
        schema.check(answer["response"]["body"], shape)
    await reaches(call, await submit(line(1), line(1)), "failed")
    upstream.script = lambda _: HANG
    await reaches(call, stuck := await submit(line(1, "Other")), "in_progress")
    await call("POST", f"{stuck}/cancel")
    await reaches(call, stuck, "cancelled")
    assert len((await call("GET", "/batches"))["data"]) == 3


async def test_fine_tuning(schema, tiny, tmp_path):
    config = config_for({"source": str(tiny), "precision": "exact"}) | {"shapes": [{"name": "default", "memory_gb": 0}]}
    async with as_command(tmp_path, config) as site:
        call = Checked(await (await site.ready()).tenant(role="manager", limits={"units": 2}), schema)
        rows = (json.dumps({"prompt": f"Question {number}", "completion": "yes"}) for number in range(40))
        order = {"model": "base", "training_file": await upload(call, "\n".join(rows), "fine-tune"), "seed": 1}

        async def start(kind):
            method = {"type": kind, kind: {"hyperparameters": {"n_epochs": 2, "batch_size": 16}}}
            return f"/fine_tuning/jobs/{(await call('POST', '/fine_tuning/jobs', order | {'method': method}))['id']}"

        kept, dropped = await start("supervised"), await start("t-few")
        await call("POST", f"{dropped}/cancel")
        await reaches(call, dropped, "cancelled")
        await reaches(call, kept, "succeeded")
        for path in ("/fine_tuning/jobs", f"{kept}/events?limit=100", f"{kept}/checkpoints"):
            assert (await call("GET", path))["data"]
