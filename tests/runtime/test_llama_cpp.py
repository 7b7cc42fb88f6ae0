"""The real `llama-server`, on a model whose tokens are single letters."""

import asyncio
import json
from pathlib import Path

import psutil
import pytest

from tests.support.gguf_models import WIDTH, write_gguf
from tests.support.site import config_for, in_process, with_embedder

PROGRAM = Path(__file__).parents[2] / ".tools/llama.cpp/bin/llama-server"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="llama-server is absent: `make llama-server` installs it")


@pytest.fixture
def model(tmp_path):
    write_gguf(path := tmp_path / "tiny.gguf")
    return {"engine": "llama.cpp", "source": str(path), "command": [str(PROGRAM)]}


@pytest.fixture
async def site(tmp_path, model, clock):
    async with in_process(tmp_path, config_for(model), clock) as running:
        yield await running.ready()


def engines():
    return [each for each in psutil.Process().children(recursive=True) if each.name() == "llama-server"]


def counts(answer):
    return answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]


async def test_it_is_metered_exactly(site):
    team = await site.tenant()
    answer = await team.chat("hello", max_tokens=9)
    assert counts(answer) == (5, 9) and len(answer.said[0]) == 9
    assert counts(await team.chat("hello", max_tokens=9, n=3)) == (5, 27)
    several = {"model": "chat", "prompt": ["ab", "cdefg"], "max_tokens": 4, "n": 2}
    assert counts(await team.ok("POST", "/v1/completions", several)) == (7, 16)
    crowd = await asyncio.gather(*(team.chat("x" * size, max_tokens=size) for size in range(1, 11)))
    assert list(map(counts, crowd)) == [(size, size) for size in range(1, 11)]
    assert await team.settled() == await site.ledger(team.name) == 9 + 27 + 16 + 55
    assert await site.ledger(team.name, "prompt_tokens") == 5 + 5 + 7 + 55


async def test_it_is_killed_and_restarted_and_the_broken_reply_costs_what_was_sent(site):
    team, (engine,) = await site.tenant(), engines()
    async with team.stream(max_tokens=8000) as under_way:
        first = await under_way.content.readuntil(b"\n\n")
        engine.kill()
        *events, last = (
            (first.decode() + await under_way.text()).strip().removesuffix("data: [DONE]").split("data: ")[1:]
        )
    assert "replica_lost" in last
    sent = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)
    assert await team.settled() == len(sent)
    assert await site.ledger(team.name, "prompt_tokens") == len("Hello")
    assert counts(await team.chat("again", max_tokens=2)) == (5, 2)
    assert len(engines()) == 1 and engines() != [engine]


async def test_prefixes_are_reused_only_on_a_tenants_own_cluster(site):
    manager = await site.tenant(role="manager", limits={"units": 1})
    await manager.ok("POST", "/admin/clusters", {"name": "own", "model": "base"})
    await manager.ok("POST", "/admin/endpoints", {"name": "own", "cluster": "own"})
    for endpoint, reused in (("chat", False), ("own", True)):
        _, again = [await manager.chat("abc" * 100, model=endpoint, max_tokens=1) for _ in range(2)]
        assert counts(again) == (300, 1)
        assert bool(again["usage"]["prompt_tokens_details"]["cached_tokens"]) == reused


async def test_slots_and_context_are_the_engines_own(tmp_path, model, clock):
    config = config_for(model | {"arguments": ["--parallel", 2, "--ctx-size", 512]})
    config = with_embedder(config, model | {"context_tokens": 256, "arguments": ["--pooling", "mean"]})
    async with in_process(tmp_path, config, clock) as site:
        team = await (await site.ready()).tenant()
        assert (await team.ok("GET", "/v1/models/chat"))["context_tokens"] == 256
        assert (await team.chat("x" * 300)).code == (400, "context_length_exceeded")
        vectors = await team.embed(["one", "three"])
        assert [len(each["embedding"]) for each in vectors["data"]] == [WIDTH, WIDTH]
        assert vectors["usage"]["prompt_tokens"] == 8
        assert (await team.embed("x" * 300)).code == (400, "context_length_exceeded")
        assert await team.settled() == 0
    assert not engines()


async def test_it_answers_as_openai_would_where_its_own_habit_differs(site):
    answer = await site.operator.chat(max_tokens=50, response_format={"type": "json_object"}, temperature=0)
    assert "{" in answer.said[0]
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert (await site.operator.chat(messages=[{"role": "user", "content": [picture]}])).status == 400


async def test_sampling_defaults_are_openais_and_not_the_files(site):
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    default, explicit, greedy = [
        (await site.operator.chat(max_tokens=200, seed=1, **fields)).said for fields in ({}, neutral, {"top_k": 1})
    ]
    assert default == explicit != greedy


async def test_a_stranger_on_this_machine_cannot_call_it(site):
    (listener,) = [each.laddr for each in engines()[0].net_connections() if each.status == psutil.CONN_LISTEN]
    assert listener.ip == "127.0.0.1"
    async with site.http.post(f"http://127.0.0.1:{listener.port}/v1/completions", json={"prompt": "a"}) as response:
        assert response.status == 401


async def test_a_file_that_will_not_load_gives_the_engines_words(tmp_path, model, clock):
    Path(model["source"]).write_text("Not a model at all.")
    async with in_process(tmp_path, config_for(model), clock) as site:
        assert "failed to load model" in (await site.cluster_is("failed"))["reason"]
