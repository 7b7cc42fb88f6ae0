import os

import pytest

from submeter.core.errors import Forbidden, NotFound
from tests.support.buckets import OBJECTS, buckets_at, check_confinement
from tests.support.site import config_for, in_process, remote, submeter


@pytest.fixture
def root(tmp_path):
    for name, data in OBJECTS.items():
        (path := tmp_path / "training" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "training"


async def test_a_tenant_reaches_only_its_own_folder(root, tmp_path, monkeypatch):
    with buckets_at(str(root), tmp_path) as bucket_of:
        await check_confinement(bucket_of, f"file://{root}", monkeypatch)


async def test_links_and_pipes_are_as_if_absent(root, tmp_path):
    for name, target in (("team/file", "team-2/secret"), ("team/folder", "team-2"), ("alias", "team-2")):
        (root / name).symlink_to(root / target)
    os.mkfifo(root / "team/pipe")
    with buckets_at(str(root), tmp_path) as bucket_of:
        for path in ("team/file", "team/folder/secret", "team/pipe", "alias/secret"):
            bucket, _ = bucket_of(path.partition("/")[0])
            with pytest.raises(NotFound):
                await bucket.take(f"file://{root}/{path}")
            assert await bucket.urls(f"file://{root}/{path.removesuffix('/secret')}") == []


def test_a_prefix_that_overlaps_the_servers_files_is_refused(tmp_path):
    for url, name in ((tmp_path, "files"), (tmp_path / "files", "tuning")):
        with buckets_at(str(url), tmp_path) as bucket_of, pytest.raises(Forbidden, match="overlaps"):
            bucket_of(name)


async def test_a_tenant_lists_its_own(root, tmp_path, upstream, clock):
    config = config_for(remote(upstream))
    async with in_process(tmp_path / "data", config, clock, SUBMETER_TRAINING_URL=str(root)) as site:
        team = await site.tenant("team")
        page = await team.ok("GET", "/v1/files/bucket", params={"limit": 1, "after": f"file://{root}/team/b"})
        assert (page["last_id"], page["has_more"]) == (f"file://{root}/team/deep", True)
        status, printed = await submeter("--url", site.url, "--key", team.key, "files", "bucket")
        assert status == 0 and f"file://{root}/team/large" in printed and "secret" not in printed


async def test_with_no_bucket_the_answer_says_to_upload(site):
    assert (await site.operator.call("GET", "/v1/files/bucket")).code == (400, "no_bucket")
