import asyncio
import contextlib
import json
import shutil
import sqlite3
import stat
import tracemalloc
import zipfile
from unittest import mock

import pytest
from alembic import command
from sqlalchemy import insert
from typer.testing import CliRunner

from submeter import cli
from submeter.core.errors import Conflict, InvalidRequest, NotFound, Unavailable
from submeter.core.worker import ADAPTER_FILES
from submeter.store.backup.archive import MANIFEST
from submeter.store.backup.tables import migrations, reflect, transaction
from submeter.store.database import Database
from submeter.store.folders import Folders
from tests.support.backups import back_up, busy, check_busy, check_it_goes_on, config, fill, restore, survey
from tests.support.browser import signed_in
from tests.support.site import in_process, submeter
from tests.support.upstream import words

ENTRY = "'2030-06-15', 't', 'team', 'k', 'chat', 'base', 1, 2, 3, 'ok'"
CHARGE = f"""
    WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < ?)
    INSERT INTO ledger (id, at, day, tenant_id, tenant, key, endpoint, model, prompt_tokens, completion_tokens,
        allowance_tokens, outcome) SELECT hex(randomblob(16)), 0, {ENTRY} FROM counted"""


def sql(data_dir, statement, *values):
    with contextlib.closing(sqlite3.connect(data_dir / "submeter.db", isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def put(data_dir, *paths):
    for path in paths:
        (place := data_dir / "files" / path).parent.mkdir(parents=True, exist_ok=True)
        place.write_text(path)


def add_file(data_dir, name):
    put(data_dir, f"{name}/content")
    sql(data_dir, "INSERT INTO files VALUES (?, 't', 'name', 'user_data', 1, 0, NULL, NULL)", name)


def delete_file(data_dir, name):
    sql(data_dir, "DELETE FROM files WHERE id = ?", name)
    shutil.rmtree(data_dir / "files" / name)


def stored(data_dir):
    return {str(path.relative_to(data_dir / "files")) for path in (data_dir / "files").glob("*/**/*") if path.is_file()}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    Database(f"sqlite:///{(folder := tmp_path_factory.mktemp('template'))}/submeter.db").close()
    put(folder, sql(folder, "UPDATE installation SET mark = 'installation-' || id RETURNING mark")[0][0])
    add_file(folder, "file-a")
    sql(folder, CHARGE, 5)
    back_up(folder, folder / "backup.zip")
    return folder


@pytest.fixture
def live(template, tmp_path):
    return shutil.copytree(template, tmp_path / "live")


async def invoke(*arguments):
    """The CLI in this process, which is quicker. Returns its status and all that it printed."""
    with mock.patch("signal.signal"):
        result = await asyncio.to_thread(CliRunner().invoke, cli.build(), [*map(str, arguments)])
    return result.exit_code, f"{result.output}{result.exception or ''}"


def rewritten(archive, change):
    with zipfile.ZipFile(archive) as old:
        entries = {name: old.read(name) for name in old.namelist()}
    change(manifest := json.loads(entries.pop(MANIFEST)), entries)
    with zipfile.ZipFile(archive, "w") as new:
        for name, data in (entries | {MANIFEST: json.dumps(manifest)}).items():
            new.writestr(name, data)


async def test_a_busy_server_is_backed_up_and_its_copy_carries_on(tmp_path, upstream, clock):
    archive, live, copy = tmp_path / "backup.zip", tmp_path / "live", tmp_path / "copy"
    async with in_process(live, config(upstream), clock) as site:
        made = await fill(await site.ready(), upstream, clock)
        browser = await signed_in(site.operator)
        before = await survey(site, made)
        async with busy(site) as key:
            status, printed = await submeter("backup", archive, "--data-dir", live)
        assert status == 0 and "ledger" in printed and stat.S_IMODE(archive.stat().st_mode) == 0o600, printed
        status, printed = await invoke("restore", archive, "--data-dir", live)
        assert status == 1 and "Another server is using" in printed
    status, printed = await invoke("restore", archive, "--data-dir", copy)
    assert status == 0, printed
    assert {path.name for path in tmp_path.iterdir()} == {"backup.zip", "live", "copy"}
    assert sql(copy, "SELECT sum(reserved) FROM meters") == [(0,)]
    with pytest.raises(Conflict, match="another database"):
        async with in_process(copy, None, clock, SUBMETER_FILES_URL=str(live / "files")):
            pass
    async with in_process(copy, None, clock) as site:
        assert await survey(site, made) == before
        assert (await browser.at(site).call("GET", "/v1/files")).status == 401
        await check_busy(site, key)
    upstream.script = words
    async with in_process(copy, None, clock) as site:
        await check_it_goes_on(await site.ready(), upstream, made)


def test_files_that_come_and_go_meanwhile_agree_with_the_rows(live, tmp_path, monkeypatch):
    """Each file is replaced by the next just as it is to be copied."""
    successors, get = {"file-a": "file-b", "file-b": "file-c", "file-c": "file-d"}, Folders.get

    async def late(self, target, folder, *parts):
        if folder in successors:
            add_file(live, successors.pop(folder))
            delete_file(live, folder)
        await get(self, target, folder, *parts)

    monkeypatch.setattr(Folders, "get", late)
    put(live, "file-without-a-row/content")
    assert not back_up(live, tmp_path / "b.zip").lost
    restore(tmp_path / "b.zip", copy := tmp_path / "copy")
    assert sql(copy, "SELECT id FROM files") == [("file-d",)] and stored(copy) == {"file-d/content"}


def test_only_unfinished_jobs_and_their_whole_checkpoints_are_kept(live, tmp_path, monkeypatch):
    whole = ["data.jsonl", "work/state.safetensors", *(f"work/step-2/{name}" for name in ADAPTER_FILES)]
    for job in ("running", "ending"):
        sql(live, "INSERT INTO tuning_jobs VALUES (?, 't', true, x'')", job)
        put(live, *(f"tuning/{job}/{path}" for path in [*whole, "work/lock", f"work/step-4/{ADAPTER_FILES[0]}"]))
    get = Folders.get

    async def ending(self, target, folder, *parts):
        await get(self, target, folder, *parts)
        if folder == "tuning/ending/work":
            sql(live, "UPDATE tuning_jobs SET unfinished = false WHERE id = 'ending'")
            shutil.rmtree(live / "files/tuning/ending")

    monkeypatch.setattr(Folders, "get", ending)
    assert set(back_up(live, tmp_path / "b.zip").files) == {"file-a/content", *(f"tuning/running/{p}" for p in whole)}


async def test_a_file_that_the_store_has_lost_is_named_and_the_rest_is_saved(live, tmp_path):
    add_file(live, "file-b")
    shutil.rmtree(live / "files/file-a")
    status, printed = await invoke("backup", tmp_path / "b.zip", "--data-dir", live)
    assert status == 1 and "had lost: file-a." in printed
    assert set((await asyncio.to_thread(restore, tmp_path / "b.zip", tmp_path / "copy")).files) == {"file-b/content"}


async def test_a_failed_backup_replaces_nothing(live):
    with zipfile.ZipFile(live / "photos.zip", "w") as other:
        other.writestr("a", "b")
    before = {path: path.read_bytes() for path in live.iterdir() if path.is_file()}
    for name, reason in (
        ("submeter.db", "not a backup"),
        ("photos.zip", "not a backup"),
        ("backup.zip", "files are not in"),
    ):
        status, printed = await invoke("backup", live / name, "--data-dir", live, "--files-url", live / "elsewhere")
        assert status == 1 and reason in printed
    assert {path: path.read_bytes() for path in live.iterdir() if path.name != "files"} == before


def test_a_folder_with_no_installation_is_refused_and_left_empty(tmp_path):
    with pytest.raises(NotFound, match="no installation"):
        back_up(tmp_path, tmp_path / "b.zip")
    assert not (tmp_path / "submeter.db").exists()


def test_an_old_schema_is_saved_as_it_is_and_brought_up_to_date_in_the_copy(tmp_path):
    with transaction(f"sqlite:///{tmp_path}/submeter.db", writing=True) as connection:
        command.upgrade(migrations(connection, "0002", ""), "0002")
        connection.execute(insert(reflect(connection)["revisions"]).values(revision=1, at=0, actor="a", changes=[]))
    sql(tmp_path, CHARGE, 3)
    back_up(tmp_path, tmp_path / "b.zip")
    assert sql(tmp_path, "SELECT * FROM alembic_version") == [("0002",)]
    restore(tmp_path / "b.zip", copy := tmp_path / "copy")
    assert sql(copy, "SELECT requests, allowance_tokens FROM daily_tokens") == [(3, 9)]
    assert sql(copy, "SELECT changes FROM revisions") == [("[]",)]


def test_memory_does_not_grow_with_the_ledger(live, tmp_path):
    def peak():
        tracemalloc.start()
        back_up(live, tmp_path / "b.zip")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peaks = []
    for _ in range(2):
        sql(live, CHARGE, 4000)
        peaks.append(min(peak(), peak()))  # Whatever else allocates in this process counts too.
    assert peaks[1] < 1.3 * peaks[0]


def smuggle(path):
    def change(manifest, entries):
        manifest["files"][path], entries[f"files/{path}"] = 1, b"x"

    return lambda archive: rewritten(archive, change)


def flip(archive):
    rewritten(archive, lambda *_: None)
    archive.write_bytes(archive.read_bytes().replace(b'"team"', b'"teal"', 1))


SPOILED = [
    (lambda archive: archive.write_bytes(archive.read_bytes()[:-30]), "cut short"),
    (lambda archive: archive.write_bytes(b""), "not a backup"),
    (flip, "checksum of tables/ledger"),
    (lambda archive: rewritten(archive, lambda manifest, _: manifest.update(format=2, tables=0)), "newer"),
    (lambda archive: rewritten(archive, lambda manifest, _: manifest.update(revision="9999")), "newer"),
    (lambda archive: rewritten(archive, lambda _, entries: entries.pop("files/file-a/content")), "disagrees"),
    (lambda archive: rewritten(archive, lambda _, entries: entries.update({"../out": b""})), "disagrees"),
    (lambda archive: rewritten(archive, lambda _, entries: entries.update({"tables/ledger.jsonl": b"1"})), "damaged"),
    (lambda archive: rewritten(archive, lambda manifest, _: manifest["tables"]["ledger"].update(rows=6)), "damaged"),
    *((smuggle(path), "no place") for path in ("../out", "file-a/../../out", "tuning//out", "installation-1")),
]


@pytest.mark.parametrize(("spoil", "reason"), SPOILED)
def test_a_bad_archive_is_refused_and_leaves_nothing(template, tmp_path, spoil, reason):
    spoil(archive := shutil.copy(template / "backup.zip", tmp_path / "b.zip"))
    with pytest.raises(InvalidRequest, match=reason):
        restore(archive, copy := tmp_path / "copy")
    assert sql(copy, "SELECT * FROM sqlite_master") == []
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"b.zip", "submeter.db"}


def test_a_target_that_is_in_use_is_refused_and_left_alone(live, tmp_path):
    with pytest.raises(Conflict, match="database is not empty"):
        restore(live / "backup.zip", live, SUBMETER_FILES_URL=str(tmp_path / "new"))
    put(live, "unfinished-restore")
    with pytest.raises(Conflict, match="files of an installation"):
        restore(live / "backup.zip", tmp_path / "copy", SUBMETER_FILES_URL=str(live / "files"))
    assert stored(live) == {"file-a/content"}


def test_a_restore_that_could_not_even_tidy_up_can_be_tried_again(template, tmp_path, monkeypatch):
    copy, real = tmp_path / "copy", Folders.put

    async def down(*_):
        raise Unavailable("The store is down.")

    async def last(self, source, path):
        await real(self, source, path)
        if path == "file-a/content":
            monkeypatch.setattr(Folders, "names", down)
            await down()

    monkeypatch.setattr(Folders, "put", last)
    with pytest.raises(Unavailable):
        restore(template / "backup.zip", copy)
    monkeypatch.undo()
    put(copy, "file-of-another-backup/content")
    restore(template / "backup.zip", copy)
    assert stored(copy) == {"file-a/content"} and sql(copy, "SELECT requests FROM daily_tokens") == [(5,)]


async def test_a_restore_that_stopped_just_after_its_commit_is_finished_by_the_server(template, tmp_path, clock):
    with mock.patch("submeter.store.backup.restoring.seal", side_effect=Unavailable("")), pytest.raises(Unavailable):
        await asyncio.to_thread(restore, template / "backup.zip", tmp_path)
    async with in_process(tmp_path, {}, clock):
        assert not (tmp_path / "files/unfinished-restore").exists()
