"""What must hold of the operator's training files, whether they are in a folder or in S3."""

import contextlib
import time
from datetime import UTC, datetime

import pytest

from submeter.core.errors import Forbidden, NotFound, SubmeterError, TooLarge
from submeter.core.records import Tenant
from submeter.jobs import buckets
from submeter.jobs.uploads import Uploads
from submeter.store.database import Database
from submeter.store.files import FileStore

OBJECTS = {
    "team/a b=雪.jsonl": b"own",
    "team/deep/b.jsonl": b"deep",
    "team/large": bytes(2**20 + 1),
    "team-2/secret": b"secret",
}
SPELLINGS = [
    *("{root}/team-2/{name}", "{root}/team/../team-2/{name}", "{root}/team/deep/../../team-2/{name}"),
    *("{root}/team//../team-2/{name}", "{root}//team-2/{name}", "{root}/team/./../team-2/{name}"),
    *("{root}/team/%2e%2e/team-2/{name}", "{root}/team/..%2fteam-2%2f{name}", "{root}/team/..\\team-2\\{name}"),
    *("{root}/team*/{name}", "{root}/team/**/{name}", "{root}/team/.[.]/team-2/{name}", "{root}/TEAM/{name}"),
    *("{root}/team/x::{root}/team-2/{name}", "simplecache::{root}/team-2/{name}", "{root}/team/{name}\0"),
    *("{root}/team/{name}?versionId=1", "{root}/team/{name}#x", "{root}/team/" + "x" * 2000, "{root}/team/\ud800"),
]


async def refusal(work):
    with pytest.raises(SubmeterError) as raised:
        await work
    return raised.value


async def check_confinement(bucket_of, root, monkeypatch):
    """`root` holds `OBJECTS`, and the tenant `team` may store 1 MB."""
    bucket, store = bucket_of("team")
    own = f"{root}/team"
    assert await bucket.urls(None) == [f"{own}/{name}" for name in ("a b=雪.jsonl", "deep", "large")]
    assert await bucket.urls(f"{own}/deep/") == [f"{own}/deep/b.jsonl"]
    assert await bucket.urls(f"{own}/none") == await bucket_of("tea")[0].urls(None) == []
    for path in ("a b=雪.jsonl", "deep/b.jsonl"):
        file = await bucket.take(f"{own}/{path}")
        assert [data async for data in await store.read(file.id)] == [OBJECTS[f"team/{path}"]]
    for spelling in SPELLINGS:
        there, absent = [await refusal(bucket.take(spelling.format(root=root, name=name))) for name in ("secret", "no")]
        assert there.body() == absent.body() and there.code in ("outside_prefix", "invalid_url"), spelling
        assert (await refusal(bucket.urls(spelling.format(root=root, name="")))).status in (400, 403)
    for path in ("none", "deep", "deep/b.jsonl/x"):
        assert isinstance(await refusal(bucket.take(f"{own}/{path}")), NotFound)

    monkeypatch.setattr(store, "workspace", lambda: pytest.fail("It was downloaded."))
    with pytest.raises(Forbidden, match="Its limit is 1 MB"):
        await bucket.take(f"{own}/large")
    monkeypatch.setattr(buckets, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(TooLarge):
        await bucket.take(f"{own}/large")


@contextlib.contextmanager
def buckets_at(url, data_dir):
    """Yields a function that gives a tenant's bucket, and the store that its files go to."""
    with contextlib.closing(Database(f"sqlite:///{data_dir}/submeter.db")) as database:
        store = FileStore(database, str(data_dir / "files"), data_dir / "scratch", time.time)

        def bucket_of(name):
            tenant = Tenant(id=name, name=name, created_at=datetime.now(UTC), storage_mb=1)
            return buckets.Bucket(url, tenant, Uploads(store, time.time)), store

        yield bucket_of
