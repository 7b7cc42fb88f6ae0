"""The pages that call models, against a scripted one."""

import asyncio
import json
import os
import re
import sys

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.console.tab import MARKUP
from tests.support.batches import line
from tests.support.site import eventually, remote
from tests.support.upstream import HANG, delta, says, usage

AWKWARD = 'it\'s "$HOME" `id` $(id) \\n \\ {x} !! 🦉\u2028\nnext\ttrue null'


async def test_models_stream_side_by_side_and_each_keeps_its_history(tab, site, upstream):
    await site.operator.ok("POST", "/admin/endpoints", {"name": "org/other", "cluster": "pool", "shared": True})
    await tab.sign_in(await site.tenant(daily_tokens=1000))
    await tab.visit("Catalogue")
    await tab.enter({"Compare chat": True, "Compare org/other": True})
    await tab.open("Compare 2")
    await expect(tab.dialog.get_by_role("row").filter(has_text="Context")).to_contain_text("8,192 tokens8,192 tokens")
    await tab.follow("Compare their replies")
    await tab.is_at("Playground")

    rest, lanes = asyncio.Event(), tab.main.get_by_role("log")
    upstream.script = lambda body: [delta("Once"), rest, delta(" more"), delta(finish="stop"), usage(7, 2), "[DONE]"]
    await tab.enter({"System prompt": "Be brief.", "Message": "Hello"})
    await tab.press("Send")
    await expect(lanes).to_contain_text(["Once", "Once"])
    rest.set()
    await expect(lanes).to_contain_text(["Once more7 tokens in, 2 out"] * 2)
    await tab.shows("4 of 1,000 tokens used")

    upstream.script = lambda body: [delta("Never ending"), HANG]
    await tab.enter({"Message": "Go on"})
    await tab.press("Send")
    await expect(lanes).to_contain_text(["Never ending"] * 2)
    assert [turn["content"] for turn in upstream.bodies[-1]["messages"]] == ["Be brief.", "Hello", "Once more", "Go on"]
    await tab.press("Stop")
    await eventually(lambda: upstream.open == 0)
    await expect(lanes).to_contain_text(["Stopped"] * 2)


async def test_a_long_reply_is_followed_without_a_layout_for_each_token(tab, site, upstream):
    await tab.sign_in(await site.tenant())
    await tab.visit("Playground")
    rest, lane = asyncio.Event(), tab.main.get_by_role("log")
    lines = [delta("A line\n")] * 1500
    upstream.script = lambda body: [*lines, delta("Half"), rest, *lines, delta(finish="stop"), usage(7, 3001), "[DONE]"]
    tools = await tab.page.context.new_cdp_session(tab.page)
    await tools.send("Performance.enable")
    await tab.enter({"Message": "Hello", "Max tokens": "4000"})
    await tab.press("Send")
    await expect(lane).to_contain_text("Half")
    await eventually(lambda: lane.evaluate("lane => lane.scrollHeight - lane.scrollTop - lane.clientHeight < 2"))
    await lane.evaluate("lane => new Promise(requestAnimationFrame).then(() => lane.scrollTop = 0)")
    rest.set()
    await expect(lane).to_contain_text("3,001 out")
    assert await lane.evaluate("lane => new Promise(requestAnimationFrame).then(() => lane.scrollTop)") == 0
    counts = {each["name"]: each["value"] for each in (await tools.send("Performance.getMetrics"))["metrics"]}
    assert counts["LayoutCount"] < 1500


async def test_the_code_sends_exactly_what_was_typed(tab, site, upstream):
    await tab.sign_in(team := await site.tenant())
    await tab.visit("Playground")
    await tab.main.get_by_text("More settings").click()
    await tab.enter({"Message": AWKWARD, "Top k": "5", "Stop": "it's\nEND", "Cache": "none"})
    await tab.open("View code")
    upstream.script = says("Fine")
    for language, program in (("Python", sys.executable), ("curl", "sh")):
        await tab.press(language)
        code = await tab.dialog.locator("pre").text_content()
        environment = os.environ | {"SUBMETER_KEY": team.key}
        process = await asyncio.create_subprocess_exec(
            program, "-c", code, env=environment, stdout=asyncio.subprocess.PIPE
        )
        assert b"Fine" in (await process.communicate())[0]
        sent = upstream.bodies.pop()
        assert (sent["messages"][0]["content"], sent["top_k"], sent["stop"]) == (AWKWARD, 5, ["it's", "END"])


async def test_a_query_shows_its_cost_first_and_markup_stays_text(tab, site, upstream):
    upstream.script = says(MARKUP)
    await tab.sign_in(await site.tenant(daily_tokens=100))
    await tab.visit("PROMPT")
    await tab.choose_file("Upload", "<i>it's.csv", f"<u>note</u>,stars\n{MARKUP},1\nplain,5\n")
    await tab.shows("1 template x 1 model x 2 rows x 32 tokens = 64 tokens at most", "so it fits", "{<u>note</u>}")
    assert not upstream.bodies
    await tab.press("Run")
    await expect(tab.row(f"Summarise: {MARKUP}")).to_contain_text(MARKUP * 2)
    rows = [json.loads(each) for each in (await tab.download("button", "Download JSONL")).splitlines()]
    assert [row["prompt"] for row in rows] == [f"Summarise: {MARKUP}", "Summarise: plain"]
    assert '"Summarise: plain"' in await tab.download("button", "Download CSV")
    tab.refusals.add((400, "/v1/prompt"))
    await tab.enter({"Query": "PROMPT '{nothing}'"})
    await expect(tab.main.get_by_role("status").filter(has_text="nothing")).to_be_visible()
    await expect(tab.main.get_by_role("button", name="Run")).to_be_disabled()
    await tab.enter({"Query": "PROMPT '{stars}'"})
    await tab.shows("= 256 tokens at most", "98 are left today, so it does not fit")
    markup = tab.main.locator("img, b, u, i")
    await expect(markup).to_have_count(0)

    await tab.enter({"Query": "PROMPT '{stars}' OPTIONS (max_tokens=5)", "Run as a batch, so that I can leave": True})
    await tab.press("Run")
    await tab.is_at("Batch of a PROMPT query")
    await expect(tab.row(MARKUP)).to_have_count(2)
    await tab.visit("Files")
    await tab.shows("<i>it's.csv")
    await expect(markup).to_have_count(0)
    await tab.visit("Playground")
    await tab.enter({"Message": MARKUP, "Max tokens": "5"})
    await tab.press("Send")
    await expect(tab.main.get_by_role("log").get_by_text(MARKUP, exact=True)).to_have_count(2)
    await expect(markup).to_have_count(0)


async def test_a_batch_runs_from_a_file_and_a_bad_one_names_its_line(tab, site):
    await tab.sign_in(await site.tenant())
    for ids, outcome in (((1, 1), "The file was refused"), ((1, 2), "2 of 2 lines")):
        await tab.visit("Batches")
        await tab.open("Create batch")
        await tab.choose_file("Upload", "in.jsonl", "\n".join(map(line, ids)))
        await expect(tab.dialog.get_by_label("Requests")).to_have_value(re.compile("file-"))
        await tab.confirm("Create batch")
        await tab.shows(outcome)
    assert len((await tab.download("link", "Download JSONL")).splitlines()) == 2


async def test_embeddings_are_split_into_calls_and_compared(tab, site, upstream):
    vectors = {"east": [1, 0], "north": [0, 1], "between": [0.6, 0.8]}
    upstream.script = lambda body: web.json_response(
        {
            "data": [{"index": index, "embedding": vectors[text]} for index, text in enumerate(body["input"])],
            "usage": {"prompt_tokens": len(body["input"])},
        }
    )
    config = {
        "models": [{"name": "embedder", "kind": "embedding", **remote(upstream)}],
        "clusters": [{"name": "vectors", "model": "embedder"}],
        "endpoints": [{"name": "embed", "cluster": "vectors", "shared": True, "max_inputs": 2}],
    }
    await tab.sign_in(site.operator)
    await tab.visit("Configuration")
    await tab.choose_file("Open a file", "a.yaml", "\n".join(f"{name}: {each}" for name, each in config.items()))
    await expect(tab.main.get_by_role("textbox")).to_have_value(re.compile("^models"))
    await tab.press("Show the changes")
    await tab.open("Apply")
    await tab.confirm("Apply")
    await tab.visit("Embeddings")
    await tab.choose_file("Open a text file", "texts.txt", "\ufeffeast\r\n\r\nnorth\r\nbetween\r\n")
    await expect(tab.main.get_by_label("Texts, one to a line")).to_have_value(re.compile("^east"))
    await tab.press("Embed")
    await expect(tab.row("3. between").first).to_contain_text("0.6000.8001.000")
    assert [body["input"] for body in upstream.bodies] == [["east", "north"], ["between"]]
    saved = [json.loads(each) for each in (await tab.download("button", "Download JSONL")).splitlines()]
    assert saved[2] == {"index": 2, "text": "between", "embedding": pytest.approx(vectors["between"])}
