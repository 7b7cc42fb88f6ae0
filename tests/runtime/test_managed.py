"""What all managed engines share, seen through `engine: command`."""

import asyncio
import os
import signal
import sys

import psutil
import pytest

from tests.support.site import as_command, config_for, eventually, in_process


@pytest.fixture
def model(stand_in):
    words = ["--host", "{host}", "--port", "{port}", "--served-model-name", "{name}", "{threads}", "$HOME; {source}"]
    command = [*stand_in.command, *words, '{"a": 1}']
    return {"engine": "command", "source": "its/name", "command": command, "api_key_env": "VLLM_API_KEY"}


@pytest.fixture
async def site(tmp_path, model, clock):
    async with in_process(tmp_path, config_for(model), clock) as running:
        yield await running.ready()


async def test_a_command_is_filled_in_and_served_with_a_secret_of_its_own(site, stand_in):
    team, (start,) = await site.tenant(), stand_in.told("start")
    assert (await team.chat(max_tokens=3)).said == ("www", "length")
    assert await team.settled() == 3
    assert start["options"]["words"] == [str(len(start["cores"])), "$HOME; its/name", '{"a": 1}']
    assert start["environment"]["VLLM_API_KEY"] not in str(start["argv"])
    assert start["environment"]["DO_NOT_TRACK"] == "1" and "SUBMETER_ADMIN_KEY" not in start["environment"]
    (call,) = stand_in.told("chat/completions")
    assert call["cache_salt"] and "priority" not in call


async def test_a_dedicated_replica_gets_its_own_cores(site, stand_in):
    manager = await site.tenant(role="manager", limits={"units": 1})
    await site.operator.ok("PATCH", "/admin/shapes/default", {"cpus": 1})
    await manager.ok("POST", "/admin/clusters", {"name": "own", "model": "base"})
    await site.cluster_is("ready", "own")
    shared, own = stand_in.told("start")
    assert own["cores"] == shared["cores"][-1:]
    assert own["options"]["words"][0] == own["environment"]["OMP_NUM_THREADS"] == "1"
    assert own["environment"]["VLLM_API_KEY"] != shared["environment"]["VLLM_API_KEY"]
    for pid in shared["pids"]:
        assert psutil.Process(pid).cpu_affinity() == (shared["cores"][:-1] or shared["cores"])


async def test_a_retired_replica_finishes_its_reply_and_then_goes(site, stand_in):
    async with site.operator.stream(max_tokens=4, user="held") as under_way:
        await under_way.content.readline()
        await site.operator.ok("PATCH", "/admin/models/base", {"slots": 2})
        await eventually(lambda: len(stand_in.told("start")) == 2)
        stand_in.release()
        assert (await under_way.text()).endswith("[DONE]\n\n")
    assert await stand_in.gone()
    assert (await site.operator.chat(max_tokens=1)).status == 200


async def test_requests_beyond_its_slots_wait_in_the_fair_queue(tmp_path, model, stand_in, clock):
    async with in_process(tmp_path, config_for(model | {"slots": 2}), clock) as site:
        team = await (await site.ready()).tenant()
        answers = asyncio.gather(*(team.chat(max_tokens=3, user="held") for _ in range(5)))

        async def all_admitted():
            return (await team.quota())[1] == 15 and len(stand_in.told("chat/completions")) >= 2

        await eventually(all_admitted)
        assert len(stand_in.told("chat/completions")) == 2
        stand_in.release()
        assert {answer.status for answer in await answers} == {200}


async def test_a_program_that_listens_beyond_loopback_is_stopped(tmp_path, model, stand_in, clock):
    model["command"] += ["--host", "0.0.0.0"]
    async with in_process(tmp_path, config_for(model), clock) as site:
        assert "127.0.0.1 alone" in (await site.cluster_is("failed"))["reason"]
        assert await stand_in.gone()


async def test_an_engine_that_dies_leaves_no_child_and_is_replaced(site, stand_in):
    os.kill(stand_in.told("start")[0]["pids"][0], signal.SIGKILL)
    assert await stand_in.gone()
    assert (await site.operator.chat(max_tokens=1)).status == 200


@pytest.mark.parametrize("ending", ["kill", "terminate"])
async def test_an_engine_and_its_children_end_with_the_server_even_if_frozen(tmp_path, model, stand_in, ending):
    async with as_command(tmp_path, config_for(model)) as site:
        await site.ready()
        os.kill(stand_in.told("start")[0]["pids"][0], signal.SIGSTOP)
        getattr(site.process, ending)()
        assert await stand_in.gone()


def python(code):
    return [sys.executable, "-c", f"import os, time; {code}", "{port}"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"command": ["/no/such/server", "{port}"]}, "Cannot run /no/such/server"),
        (
            {"command": python("print('x\\n' * 10**5, 'no memory', os.environ['API_KEY']); exit(3)")},
            "no memory [secret]",
        ),
        ({"command": python("exit(3)")}, "exited with status 3"),
        ({"command": python("time.sleep(1000)"), "start_timeout_s": 1}, "`start_timeout_s` of 1"),
        ({"engine": "llama.cpp", "command": ["echo"], "source": "a/b:Q8_0"}, "--hf-repo a/b:Q8_0 --no-mmproj"),
        ({"engine": "llama.cpp", "command": ["echo"], "source": "a/b/c/d.gguf"}, "--hf-repo a/b --hf-file c/d.gguf"),
    ],
)
async def test_a_failed_start_says_why(tmp_path, clock, fields, said):
    async with in_process(tmp_path, config_for({"engine": "command", "source": "x", **fields}), clock) as site:
        assert said in (await site.cluster_is("failed"))["reason"]


async def test_only_the_operator_writes_or_reads_a_command(site, model):
    manager = await site.tenant(role="manager")
    assert (await manager.call("POST", "/admin/models", model | {"name": "mine"})).status == 403
    assert (await manager.call("PATCH", "/admin/models/base", {"command": ["x", "{port}"]})).status == 403
    assert (await manager.call("POST", "/admin/apply", config_for(model))).status == 403
    assert "command" not in await manager.ok("GET", "/admin/models/base")


async def test_a_model_that_cannot_work_is_refused(tmp_path, clock):
    cases = {
        "holds `{port}`": {"engine": "command"},
        "write a list": {"engine": "command", "command": "serve --port {port}"},
        "put quotes": {"engine": "command", "command": ["serve", {"port": None}]},
        "`{prot}` is not": {"engine": "command", "command": ["serve", "{prot}"]},
        "the model's `context_tokens`": {"engine": "command", "command": ["serve", "{port}", "{context_tokens}"]},
        "set `slots`": {"engine": "vllm", "arguments": ["--max_num_seqs=9"]},
        "sets `--host`": {"engine": "llama.cpp", "arguments": ["--host", "localhost"]},
        "needs `engine: builtin`": {"engine": "vllm", "device": "cpu"},
        "needs `engine: vllm` or": {"slots": 2},
        "add `engine: llama.cpp`": {"source": "/models/small.gguf"},
    }
    async with in_process(tmp_path, {}, clock) as site:
        for said, fields in cases.items():
            answer = await site.operator.call("POST", "/admin/models", {"name": "m", "source": "/x", **fields})
            assert answer.status == 400 and said in answer.message
