import asyncio

import aiohttp
import pytest
import transformers

from submeter.core.errors import Conflict, Unavailable
from submeter.core.worker import ADAPTER_FILES
from submeter.store.folders import Folders
from tests.support.adapters import random_adapter
from tests.support.backups import back_up, busy, check_busy, check_it_goes_on, config, fill, restore, survey
from tests.support.buckets import OBJECTS, buckets_at, check_confinement
from tests.support.site import User, eventually, in_process, submeter
from tests.support.tuning import jsonl, pairs
from tests.support.upstream import words

JOBS = "/v1/fine_tuning/jobs"


def shared(postgres, s3):
    return {"SUBMETER_DATABASE_URL": postgres.fresh(), "SUBMETER_FILES_URL": s3.fresh()}


async def test_an_installation_moves_to_postgresql_and_s3_and_back(tmp_path, upstream, clock, postgres, s3):
    archive, there = tmp_path / "backup.zip", shared(postgres, s3)
    async with in_process(tmp_path / "first", config(upstream), clock) as site:
        made = await fill(await site.ready(), upstream, clock)
        before = await survey(site, made)
        await asyncio.to_thread(back_up, tmp_path / "first", archive)

    async def full(*_):
        raise Unavailable("The store is full.")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Unavailable):
        put = Folders.put
        patch.setattr(Folders, "put", lambda *given: (full if given[-1].endswith("/table") else put)(*given))
        await asyncio.to_thread(restore, archive, tmp_path / "second", **there)
    await asyncio.to_thread(restore, archive, tmp_path / "second", **there)

    async with in_process(tmp_path / "second", None, clock, **there) as site:
        assert await survey(await site.ready(), made) == before
        async with busy(site) as key:
            await asyncio.to_thread(back_up, tmp_path, archive, **there)
        with pytest.raises(Conflict, match="not empty"):
            await asyncio.to_thread(restore, archive, tmp_path / "other", **there)
    await asyncio.to_thread(restore, archive, tmp_path / "third")
    async with in_process(tmp_path / "third", None, clock) as site:
        assert await survey(site, made) == before
        await check_busy(site, key)
    upstream.script = words
    async with in_process(tmp_path / "second", None, clock, **there) as site:
        await check_it_goes_on(await site.ready(), upstream, made)


async def test_a_job_from_a_bucket_resumes_in_a_copy_that_has_the_custom_models(tmp_path, tiny, clock, postgres, s3):
    archive, here, bucket = tmp_path / "backup.zip", shared(postgres, s3), s3.fresh()
    s3.files.pipe(f"{bucket}/team/examples.jsonl", jsonl(pairs()).encode())
    setup = {"models": [{"name": "tiny", "source": str(tiny), "precision": "exact"}]}
    setup |= {"shapes": [{"name": "default", "memory_gb": 0}]}
    random_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path, "t-few")
    form = aiohttp.FormData({"model": "tiny"})
    for field, name in zip(("config", "weights"), ADAPTER_FILES, strict=True):
        form.add_field(field, (tmp_path / name).read_bytes(), filename=name)

    async with in_process(tmp_path / "live", setup, clock, SUBMETER_TRAINING_URL=bucket, **here) as site:
        team = await site.tenant("team", limits={"units": 1})
        order = {"model": "tiny", "training_file": f"{bucket}/team/examples.jsonl", "cluster": "none"}
        assert (await team.call("POST", JOBS, order)).status == 404
        settings = ["--model", "tiny", "--epochs", 50, "--batch-size", 1, "--detach"]
        status, job = await submeter("--url", site.url, "--key", team.key, "tune", order["training_file"], *settings)
        assert status == 0 and (await team.ok("GET", "/v1/files"))["data"] == [], job
        job = f"{JOBS}/{job.strip()}"
        model = await team.ok("POST", "/v1/custom-models", data=form)

        async def saved():
            return (await team.ok("GET", f"{job}/checkpoints"))["data"]

        await eventually(saved)
        await asyncio.to_thread(back_up, tmp_path, archive, **here)

    await asyncio.to_thread(restore, archive, tmp_path / "copy")
    async with in_process(tmp_path / "copy", None, clock) as site:
        team = User(site, team.key)
        async with team.open("GET", f"/v1/custom-models/{model['name']}/files/{ADAPTER_FILES[1]}") as response:
            assert await response.read() == (tmp_path / ADAPTER_FILES[1]).read_bytes()

        async def resumed():
            return "resumes after step" in (await team.call("GET", f"{job}/events?limit=1000")).text

        await eventually(resumed)


async def test_a_tenant_reaches_only_its_own_prefix(tmp_path, s3, monkeypatch):
    root = s3.fresh()
    s3.files.pipe({f"{root}/{name}": data for name, data in OBJECTS.items()})
    with buckets_at(root, tmp_path) as bucket_of:
        await check_confinement(bucket_of, root, monkeypatch)
