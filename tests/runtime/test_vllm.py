"""vLLM needs a GPU, so a stand-in plays it."""

import asyncio
import json

import aiohttp
import numpy as np
import pytest
import safetensors.numpy

from submeter.core.errors import InvalidRequest
from submeter.runtime.vllm import check_adapter
from tests.support.site import config_for, eventually, in_process, with_embedder

CONFIG = {"architectures": ["LlamaForCausalLM"], "vocab_size": 10, "hidden_size": 8, "intermediate_size": 8}
CONFIG |= {"num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 4096}


def folder_with(path, **changes):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(CONFIG | changes))
    return str(path)


@pytest.fixture
def model(tmp_path, stand_in):
    return {"engine": "vllm", "source": folder_with(tmp_path / "model"), "command": stand_in.command}


@pytest.fixture
async def site(tmp_path, model, clock):
    async with in_process(tmp_path, config_for(model), clock) as running:
        yield await running.ready()


def upload(user, method="LORA", rank=2, model="base"):
    shapes = {"lora_A.weight": (rank, 8), "lora_B.weight": (8, rank)} if method == "LORA" else {"ia3_l": (8, 1)}
    module = "base_model.model.model.layers.0.self_attn.k_proj"
    weights = safetensors.numpy.save({f"{module}.{name}": np.ones(shape, "f") for name, shape in shapes.items()})
    form = aiohttp.FormData({"model": model})
    form.add_field("config", json.dumps({"peft_type": method, "r": rank}), filename="config")
    form.add_field("weights", weights, filename="weights")
    return user.call("POST", "/v1/custom-models", data=form)


async def serve(user, name, method="LORA"):
    made = await upload(user, method)
    return await user.call("POST", "/admin/endpoints", {"name": name, "cluster": "pool", "model": made["name"]})


async def test_the_command_line_follows_the_model_and_its_gpus(tmp_path, model, stand_in, clock):
    config = config_for(model | {"gpus": 2, "slots": 9, "arguments": ["--tool-call-parser", "hermes"]})
    config = with_embedder(config, model)
    async with in_process(tmp_path, config, clock, CUDA_VISIBLE_DEVICES="0,1,2,3,4") as site:
        await site.ready()
        assert (await site.operator.embed(["ab", "c"]))["usage"]["prompt_tokens"] == 3
        assert (await site.operator.ok("GET", "/v1/models/embed"))["context_tokens"] == 4096
        manager = await site.tenant(role="manager", limits={"units": 2})
        await site.operator.ok("PATCH", "/admin/shapes/default", {"gpus": 2})
        await manager.ok("POST", "/admin/clusters", {"name": "own", "model": "embedder"})
        await site.cluster_is("ready", "own")
    starts = sorted(stand_in.told("start"), key=lambda start: start["environment"]["CUDA_VISIBLE_DEVICES"])
    assert [start["environment"]["CUDA_VISIBLE_DEVICES"] for start in starts] == ["0,1", "2", "3,4"]
    assert [start["options"]["tensor_parallel_size"] for start in starts] == ["2", "1", "2"]
    chat, embedder, _ = (start["options"] for start in starts)
    assert chat["words"] == ["serve", model["source"]] and chat["host"] == "127.0.0.1"
    assert (chat["max_num_seqs"], chat["tool_call_parser"], chat["scheduling_policy"]) == ("9", "hermes", "priority")
    assert chat["generation_config"] == "vllm"
    assert chat["enable_lora"] and not chat["no_enable_prefix_caching"]
    assert embedder["runner"] == "pooling" and embedder["no_enable_prefix_caching"] and not embedder["enable_lora"]
    assert starts[0]["environment"]["VLLM_NO_USAGE_STATS"] == "1"


async def test_replicas_on_one_gpu_get_a_utilization_from_their_budget(tmp_path, model, stand_in, clock, fake_gpus):
    fake_gpus.set_gpus(80)
    config = config_for(model | {"gpu_memory_gb": 20.5})
    config = with_embedder(config, model | {"arguments": ["--gpu-memory-utilization", 0.5]})
    async with in_process(tmp_path, config, clock, HF_HUB_ETAG_TIMEOUT="1500000000") as site:
        await site.ready()
        await site.operator.ok("POST", "/admin/clusters", {"name": "late", "model": "base"})
        assert "needs 20.5 GiB, and GPU 0 has 19.5" in (await site.cluster_is("waiting", "late"))["reason"]
    starts = stand_in.told("start")
    assert sorted(start["options"]["gpu_memory_utilization"] for start in starts) == ["0.25", "0.5"]
    for start in starts:
        assert start["argv"].count("--gpu-memory-utilization") == 1
        assert start["environment"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert int(start["environment"]["HF_HUB_ETAG_TIMEOUT"]) <= 3600


async def test_each_tenant_has_its_salt_and_requests_their_priority(site, stand_in):
    for team in (await site.tenant(), await site.tenant()):
        await team.chat(max_tokens=1)
    first, second = stand_in.told("chat/completions")
    assert first["cache_salt"] != second["cache_salt"] and first["priority"] == 0
    assert (await team.ok("GET", "/v1/models/chat"))["precision"] is None
    assert (await team.chat(max_tokens=5000)).code == (400, "context_length_exceeded")


async def test_choices_are_added_up_even_if_the_caller_leaves(site):
    team = await site.tenant()
    usage = (await team.chat(max_tokens=4, n=3))["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (7, 12)
    async with team.stream(max_tokens=4, n=3, user="held") as under_way:
        for _ in range(6):
            await under_way.content.readuntil(b"\n\n")
    assert await team.settled() == 12 + 6


async def test_a_lora_is_loaded_once_and_the_longest_unused_makes_room(site, stand_in, monkeypatch):
    monkeypatch.setattr("submeter.gateway.loras.MAX_LOADED_LORAS", 2)
    operator = site.operator
    for name in "abc":
        assert (await serve(operator, name)).status == 200
    async with operator.stream(model="a", max_tokens=4, user="held") as under_way:
        await under_way.content.readline()
        answers = await asyncio.gather(*(operator.chat(model="b") for _ in range(5)))
        answers += [await operator.chat(model=name) for name in "cb"]
    assert {answer.status for answer in answers} == {200}
    a, b, c, b_again = (call["lora_name"] for call in stand_in.told("load_lora_adapter"))
    assert b == b_again and [call["lora_name"] for call in stand_in.told("unload_lora_adapter")] == [b, c]
    calls = stand_in.told("chat/completions")
    assert [call["model"] for call in calls] == [a, *[b] * 5, c, b] and not any("adapter" in call for call in calls)

    await operator.ok("PATCH", "/admin/models/base", {"slots": 3})
    await eventually(lambda: len(stand_in.told("start")) == 2)
    assert (await operator.chat(model="a")).status == 200


async def test_what_the_engine_cannot_apply_is_refused_beforehand(site):
    assert (await site.operator.ok("GET", "/admin/models/base"))["fine_tuning"]["methods"] == ["lora"]
    await site.operator.ok("PATCH", "/admin/models/base", {"fine_tuning": {"methods": ["lora", "t-few"]}})
    assert (await serve(site.operator, "few", "IA3")).code == (409, "method_not_served")
    assert "at most 64" in (await upload(site.operator, rank=128)).message
    await serve(site.operator, "lora")
    for change in ({"engine": "llama.cpp"}, {"fine_tuning": None}):
        assert (await site.operator.call("PATCH", "/admin/models/base", change)).code == (409, "method_not_served")


async def test_the_refusal_of_an_architecture_gives_the_line_that_serves_it(site, model, tmp_path):
    other = {"name": "other", "source": folder_with(tmp_path / "other", architectures=["MambaForCausalLM"])}
    assert "`engine: vllm`" in (await site.operator.call("POST", "/admin/models", other)).message
    await site.operator.ok("POST", "/admin/models", model | other)
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"model": "other"})
    assert (await site.operator.chat(max_tokens=1)).status == 200
    assert (await upload(site.operator, model="other")).code == (400, "not_tunable")


async def test_a_completion_with_no_length_gets_the_room_that_is_left(site):
    await site.set(shared=False)
    body = {"model": "chat", "prompt": "a" * 4076}
    assert (await site.operator.ok("POST", "/v1/completions", body))["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize("pattern_key", ["rank_pattern", "alpha_pattern"])
def test_a_pattern_that_changes_the_lora_scale_is_refused(tmp_path, pattern_key):
    config = {"r": 8, "lora_alpha": 16, "rank_pattern": {"q_proj": 8}, "alpha_pattern": {"q_proj": 16.0}}
    (config_path := tmp_path / "adapter_config.json").write_text(json.dumps(config))
    check_adapter(tmp_path)
    config_path.write_text(json.dumps(config | {pattern_key: {"q_proj": 4}}))
    with pytest.raises(InvalidRequest, match=f"ignores `{pattern_key}`"):
        check_adapter(tmp_path)
