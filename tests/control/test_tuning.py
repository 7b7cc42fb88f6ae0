import contextlib
import json

import openai
import peft
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.adapters import random_adapter
from tests.support.site import as_command, config_for, eventually, in_process, submeter

QUICK = {"n_epochs": 2, "batch_size": 16}
SETUP = {"shapes": [{"name": "default", "price_per_hour": 3600, "memory_gb": 0}]}


def examples(count=40):
    return "\n".join(json.dumps({"prompt": f"Question {n}", "completion": "yes"}) for n in range(count))


@pytest.fixture(scope="module")
async def site(tmp_path_factory, tiny):
    config = config_for({"source": str(tiny), "precision": "exact"}) | SETUP
    async with as_command(tmp_path_factory.mktemp("tuning"), config) as running:
        yield await running.ready()


@pytest.fixture
async def team(site):
    team = await site.tenant(role="manager", limits={"units": 2})
    yield team
    for kind in ("endpoints", "clusters"):
        for record in (await team.ok("GET", f"/admin/{kind}"))["data"]:
            await team.call("DELETE", f"/admin/{kind}/{record['name']}")


async def start(user, text=None, **fields):
    file = await user.sdk.files.create(file=("train.jsonl", (text or examples()).encode()), purpose="fine-tune")
    return await user.sdk.fine_tuning.jobs.create(**{"model": "base", "training_file": file.id, "seed": 1} | fields)


async def reaches(user, job, *statuses):
    async def reached():
        state = await user.ok("GET", f"/v1/fine_tuning/jobs/{job.id}")
        assert state["status"] in statuses or not state["finished_at"], state
        return state["status"] in statuses and state

    return await eventually(reached, 300)


async def serve(team, **models):
    await team.call("POST", "/admin/clusters", {"name": "own", "model": "base"})
    for name, model in models.items():
        await team.ok("POST", "/admin/endpoints", {"name": name, "cluster": "own", "model": model})


async def first_token(team, endpoint, prompt):
    body = {"model": endpoint, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    return (await team.ok("POST", "/v1/completions", body))["choices"][0]["logprobs"]["token_logprobs"][0]


def expected_first_token(model, prompt):
    with torch.no_grad():
        return pytest.approx(model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item(), abs=1e-4)


async def test_a_job_makes_a_model_that_is_served_exported_and_billed(site, team, tiny, tmp_path):
    jobs = team.sdk.fine_tuning.jobs
    made = [
        await start(team, method={"type": kind, kind: {"hyperparameters": QUICK}}) for kind in ("supervised", "t-few")
    ]
    await reaches(team, made[0], "running", "succeeded")
    assert made[0].cluster == made[1].cluster
    done = [await reaches(team, job, "succeeded") for job in made]
    assert [job["fine_tuned_model"] for job in done] == ["ft:base:custom:v1", "ft:base:custom:v2"]
    events = [event async for event in jobs.list_events(made[0].id, limit=3)]
    assert "is ready" in events[0].message and any("valid_mean_token_accuracy" in event.data for event in events)
    names = [point.fine_tuned_model_checkpoint async for point in jobs.checkpoints.list(made[0].id)]
    assert names.count("ft:base:custom:v1") == 1

    await serve(team, first="ft:base:custom:v1", second="ft:base:custom:v2")
    for endpoint, job in zip(("first", "second"), done, strict=True):
        run = [
            "--url",
            site.url,
            "--key",
            team.key,
            "custom-models",
            "export",
            job["fine_tuned_model"],
            tmp_path / endpoint,
        ]
        assert (await submeter(*run))[0] == 0
        reference = peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path / endpoint
        )
        assert await first_token(team, endpoint, [1, 300, 301]) == expected_first_token(reference, [1, 300, 301])
    assert [each["name"] for each in (await team.ok("GET", "/admin/clusters"))["data"]] == ["own"]
    billed = {line["cluster"]: float(line["amount"]) for line in (await team.ok("GET", "/admin/bill"))["data"]}
    assert billed[made[0].cluster] > 0
    other = await site.tenant(role="manager")
    for path in (f"fine_tuning/jobs/{made[0].id}/events", "custom-models/ft:base:custom:v1/files/adapter_config.json"):
        assert (await other.call("GET", f"/v1/{path}")).status == 404


async def test_adapters_share_no_prefix_or_cached_reply_and_can_be_removed_mid_reply(site, team, tiny, tmp_path):
    base, run = transformers.AutoModelForCausalLM.from_pretrained(tiny), ["--url", site.url, "--key", team.key]
    references, names = {"plain": base}, {"plain": None}
    for name, method in (("a", "lora"), ("b", "t-few")):
        references[name] = random_adapter(base, tmp_path / name, method)
        names[name] = (await submeter(*run, "custom-models", "import", tmp_path / name, "--suffix", name))[1].strip()
    await serve(team, **names)
    prompt = [1, *range(100, 300)]
    for name in ("a", "b", "plain", "a"):
        assert await first_token(team, name, prompt) == expected_first_token(references[name], prompt)
    for name in ("a", "b"):
        await team.ok("PATCH", "/admin/endpoints/plain", {"model": names[name], "cache": {"mode": "standard"}})
        assert await first_token(team, "plain", prompt) == expected_first_token(references[name], prompt)

    assert "endpoint `a`" in (await team.call("DELETE", f"/v1/custom-models/{names['a']}")).message
    async with team.stream(model="a", max_tokens=1500, ignore_eos=True) as under_way:
        await team.ok("DELETE", "/admin/endpoints/a")
        assert (await team.sdk.models.delete(names["a"])).deleted
        assert (await under_way.text()).endswith("[DONE]\n\n")
    assert (await site.operator.call("PATCH", "/admin/models/base", {"version": "2"})).code == (
        409,
        "base_model_mismatch",
    )
    (tmp_path / "b" / "adapter_model.safetensors").write_bytes(b"no")
    assert "damaged" in (await submeter(*run, "custom-models", "import", tmp_path / "b"))[1]


@pytest.mark.parametrize(
    ("text", "fields", "says"),
    [
        (examples(31), {}, "32"),
        (examples() + "\n{broken", {}, "41"),
        (None, {"validation_file": "file-1"}, "one file"),
        (None, {"hyperparameters": {"epochs": 1}}, "epochs"),
        (None, {"model": "untunable"}, "no fine-tuning"),
    ],
    ids=["too few", "broken line", "second dataset", "unknown setting", "untunable"],
)
async def test_a_job_that_cannot_work_is_refused_before_it_is_queued(site, team, tiny, text, fields, says):
    await site.operator.call("POST", "/admin/models", {"name": "untunable", "source": str(tiny), "fine_tuning": None})
    with pytest.raises(openai.BadRequestError, match=says):
        await start(team, text, **fields)
    assert (
        not (await team.ok("GET", "/v1/fine_tuning/jobs"))["data"]
        and not (await team.ok("GET", "/admin/clusters"))["data"]
    )


async def test_a_job_needs_a_unit_and_ends_when_it_is_cancelled_or_its_cluster_goes(site, team):
    with pytest.raises(openai.PermissionDeniedError, match="increase of 1"):
        await start(await site.tenant())
    await team.ok("POST", "/admin/clusters", {"name": "gym", "model": "base", "type": "fine_tuning"})
    first, second = [
        await start(team, hyperparameters={"n_epochs": 50}, extra_body={"cluster": "gym"}) for _ in range(2)
    ]
    assert (await team.sdk.fine_tuning.jobs.cancel(first.id)).status == "cancelled"
    await team.ok("DELETE", "/admin/clusters/gym")
    assert (await reaches(team, second, "failed"))["error"]["code"] == "cluster_deleted"
    await eventually(lambda: not any("submeter.tuning" in worker.cmdline() for worker in site.workers()))


async def test_a_hung_job_is_ended_old_jobs_go_and_a_full_store_takes_no_job(tmp_path, tiny, clock, monkeypatch):
    def trainers():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [each for each in psutil.Process().children() if "train" in each.cmdline()]

    monkeypatch.setattr("submeter.store.tuning.MAX_KEPT_PER_TENANT", 1)
    monkeypatch.setattr("submeter.control.tuning.run.MAX_DEATHS", 1)
    async with in_process(tmp_path, {"models": [{"name": "base", "source": str(tiny)}]}, clock) as site:
        team = await site.tenant(limits={"units": 1})
        monkeypatch.setattr("submeter.runtime.training.HUNG_AFTER_S", 2)
        first = await start(team)
        (await eventually(trainers))[0].suspend()
        assert "hanging" in (await reaches(team, first, "failed"))["error"]["message"]
        second = await start(team)
        assert [job["id"] for job in (await team.ok("GET", "/v1/fine_tuning/jobs"))["data"]] == [second.id]
        await site.operator.ok("PATCH", f"/admin/tenants/{team.name}", {"storage_mb": 0})
        again = await team.call("POST", "/v1/fine_tuning/jobs", {"model": "base", "training_file": first.training_file})
        assert again.code == (403, "storage_limit_exceeded")


async def test_a_job_resumes_from_its_checkpoint_after_the_server_is_killed(tmp_path, tiny):
    config = {"models": [{"name": "base", "source": str(tiny)}]}
    async with as_command(tmp_path, config) as site:
        job = await start(
            site.operator, hyperparameters={"n_epochs": 12, "batch_size": 2, "early_stopping_patience": 0}
        )

        async def saved():
            return (await site.operator.ok("GET", f"/v1/fine_tuning/jobs/{job.id}/checkpoints"))["data"]

        assert not (await site.operator.ok("POST", "/admin/apply?prune=true", config))["data"]
        await eventually(saved)
        site.process.kill()
    async with as_command(tmp_path, config) as site:
        await reaches(site.operator, job, "succeeded")
        status, printed = await submeter("--url", site.url, "--key", site.operator.key, "jobs", "watch", job.id)
        steps = [int(line.split()[1]) for line in printed.splitlines() if line.startswith("Step ")]
        assert status == 0 and "resumes after step" in printed and printed.endswith("ft:base:custom:v1\n")
        assert steps == sorted(set(steps)) and steps[-1] == job.total_steps


async def test_an_adapter_that_overflows_fails_its_own_requests_only_and_its_name_is_not_reused(
    site, team, tiny, tmp_path
):
    random_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path, "lora")
    weights = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor * 1e30 for name, tensor in load_file(weights).items()}, weights)
    run = ["--url", site.url, "--key", team.key, "custom-models"]
    await submeter(*run, "delete", (await submeter(*run, "import", tmp_path))[1].strip())
    assert (await submeter(*run, "import", tmp_path))[1] == "ft:base:custom:v2\n"
    await serve(team, faulty="ft:base:custom:v2", plain=None)
    assert (await team.chat(model="faulty", top_p=0.9)).code == (400, "generation_failed")
    assert (await team.chat(model="plain", max_tokens=1)).status == 200
