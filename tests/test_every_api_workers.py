"""Adapters, templates and frozen replicas on the built-in engine, through each API."""

import asyncio
from unittest import mock

import psutil
import pytest
import transformers
from tokenizers import Tokenizer

from submeter.control import replica
from submeter.runtime import health
from tests.control.test_stacking import upload
from tests.control.test_workers import gone
from tests.support.adapters import random_adapter
from tests.support.apis import EMBEDDING, EVERY, LIVE, among, ask, each_of
from tests.support.models import MARKERS, tiny_model
from tests.support.site import MINILM, Clock, config_for, eventually, in_process, with_embedder

LONG_PROMPT = "The river runs past the old mill. " * 6 + "Where?"
ENDLESS = 15_000


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Greedy, it never ends a reply. Not every API has `ignore_eos`."""
    model = tiny_model(folder := tmp_path_factory.mktemp("endless"), max_position_embeddings=16384)
    model.lm_head.weight[MARKERS.index("</s>")] = 0
    model.save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture(scope="module")
def impatient():
    with mock.patch.dict(replica._PATIENCE_S, builtin=2):
        yield


@pytest.fixture(scope="module")
async def site(tmp_path_factory, tiny, impatient):
    folder, base = tmp_path_factory.mktemp("workers"), transformers.AutoModelForCausalLM.from_pretrained(tiny)
    config = with_embedder(config_for({"source": str(tiny), "precision": "exact"}), {"source": MINILM})
    config["clusters"][0]["concurrency"] = 32
    others = set(psutil.Process().children())
    async with in_process(folder / "data", config, Clock()) as site:
        site.workers, site.adapters = lambda: set(psutil.Process().children()) - others, {}
        for name, method in (("a", "lora"), ("b", "t-few"), ("doomed", "lora")):
            random_adapter(base, folder / name, method, lora_alpha=64)
            site.adapters[name] = (await upload(site.operator, "base", folder / name))["name"]
            endpoint = {"name": name, "cluster": "pool", "model": site.adapters[name], "shared": True}
            await site.operator.ok("POST", "/admin/endpoints", endpoint)
        cached = {"name": "moving", "cluster": "pool", "shared": True, "cache": {"mode": "standard"}}
        await site.operator.ok("POST", "/admin/endpoints", cached)
        yield await site.ready()


async def under_way(team, tokens):
    """Returns once that many are reserved, and the worker has answered a later request."""

    async def reserved():
        return (await team.quota())[1] >= tokens

    await eventually(reserved)
    assert (await team.site.operator.chat(max_tokens=1)).status == 200


def tokens_in(tiny, text):
    return len(Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(text, add_special_tokens=False))


async def test_one_long_prompt_on_two_adapters_and_the_base_equals_each_cold_run(site):
    """A new tenant shares no prefix and no cached reply, and so runs cold."""
    teams, texts = await each_of(EVERY, lambda _: site.tenant()), []

    async def text(way):
        return (await ask(teams[way], way, LONG_PROMPT, 20, model="moving")).text

    for name in ("a", "b", "chat"):
        chat = (await ask(await site.tenant(), "chat", LONG_PROMPT, 20, model=name)).text
        raw = (await ask(await site.tenant(), "completions", LONG_PROMPT, 20, model=name)).text
        await site.set("moving", model=site.adapters.get(name))
        assert await each_of(EVERY, text) == {way: raw if "completions" in way else chat for way in EVERY}
        texts.append((chat, raw))
    assert [len(set(kind)) for kind in zip(*texts, strict=True)] == [3, 3]


@pytest.mark.parametrize("way", EVERY)
async def test_a_prompt_has_one_start_token(site, tiny, way):
    team = await site.tenant()
    written = "<s>Hello" if "completions" in way else "<s>[TURN]user: Hello</s>[TURN]assistant:"
    await ask(team, way, written if "completions" in way else "Hello", 1)
    assert await site.ledger(team.name, "prompt_tokens") == tokens_in(tiny, written)


@pytest.mark.parametrize("way", among(EVERY, "chat", "responses", "messages"))
async def test_an_earlier_call_is_rendered_with_its_arguments_encoded_once(site, tiny, way):
    team, hello, arguments = await site.tenant(), {"role": "user", "content": "Hello"}, '{"city": "Oslo"}'
    history = {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
        "responses": [
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"city": "Oslo"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Rain"}]},
        ],
    }[way.split()[0]]
    written = f"<s>[TURN]user: Hello</s>[TURN]assistant: f{arguments}</s>[TURN]tool: Rain</s>[TURN]assistant:"
    assert (await ask(team, way, [hello, *history])).text == (await ask(team, "completions", written)).text
    assert await site.ledger(team.name, "prompt_tokens") == 2 * tokens_in(tiny, written)


async def test_an_adapter_is_removed_after_its_requests_are_cancelled(site):
    team = await site.tenant(daily_tokens=ENDLESS * len(EVERY))
    asking = [asyncio.create_task(ask(team, way, tokens=ENDLESS, model="doomed")) for way in EVERY]
    await under_way(team, ENDLESS * len(EVERY))
    for task in asking:
        task.cancel()
    for batch in (await team.ok("GET", "/v1/batches"))["data"]:
        await team.ok("POST", f"/v1/batches/{batch['id']}/cancel")
    await site.operator.ok("DELETE", "/admin/endpoints/doomed")
    assert (await site.operator.ok("DELETE", f"/v1/custom-models/{site.adapters['doomed']}"))["deleted"]
    assert await team.settled() == await site.ledger(team.name) < ENDLESS * len(LIVE)
    assert (await ask(team, "chat", model="a")).text


async def test_on_frozen_replicas_begun_replies_fail_and_all_else_moves(site, monkeypatch):
    """A job's reply is never shown in part, so it is simply made again."""
    team, workers, ways = await site.tenant(daily_tokens=10**6), site.workers(), EVERY + EMBEDDING
    failing = among(LIVE, "chat", "completions", "responses", "messages")
    jobs = [way for way in EVERY if way not in failing]

    async def text(way, tokens=10):
        outcome = await ask(team, way, tokens=tokens, model=None if way in EMBEDDING else "a")
        return outcome.error or outcome.text

    expected = await each_of(ways, text), await each_of(jobs, lambda way: text(way, 200))
    used = await team.settled()
    begun = asyncio.create_task(each_of(failing, lambda way: ask(team, way, tokens=ENDLESS)))
    await under_way(team, ENDLESS * len(failing))
    repeated = asyncio.create_task(each_of(jobs, lambda way: text(way, 200)))
    await under_way(team, ENDLESS * len(failing) + 200)
    for worker in workers:
        worker.suspend()
    with monkeypatch.context() as patch:
        patch.setattr(health, "TIMEOUT_S", 0.2)
        moved = asyncio.create_task(each_of(ways, text))
        await eventually(lambda: all(map(gone, workers)))
    assert [way for way, outcome in (await begun).items() if not outcome.error] == []
    assert (await moved, await repeated) == expected
    assert len(site.workers()) == len(workers) == 2
    assert 2 * used < await team.settled() == await site.ledger(team.name, "allowance_tokens")
