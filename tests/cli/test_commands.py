import json
import os
import re
from functools import partial

import pytest

from tests.support.site import ADMIN, User, as_command, eventually, submeter
from tests.support.upstream import DROP, delta, says


@pytest.fixture
def run(site):
    return partial(submeter, SUBMETER_URL=site.url, SUBMETER_KEY=ADMIN)


async def test_an_operator_sets_up_a_team_and_it_calls_a_model(site, run):
    assert "5,000" in (await run("tenants", "create", "007", "--daily-tokens", "5000"))[1]
    key = (await run("keys", "create", "007"))[1].strip()
    assert await run("--key", key, "chat", "Hi", "--max-tokens", 3) == (0, " w w w\n")
    assert re.search(r"007 +5,000 +3 +0 +4,997", (await run("quota"))[1])
    assert re.search(r"007 +chat +1 +7 +3", (await run("usage"))[1])
    assert re.search(r"chat +base +chat .* 8,192", (await run("--key", key, "models"))[1])
    await run("tenants", "update", "007", "--daily-tokens", "null")
    assert json.loads((await run("tenants", "show", "007"))[1])["daily_tokens"] is None
    assert await run("--key", key, "tenants") == (1, "Error: This needs a manager's key or the operator's.\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_apply_shows_the_difference(site, run, tmp_path, encoding):
    (file := tmp_path / "c.yaml").write_bytes("tenants:\r\n- name: no\r\n  daily_tokens: 1_000\r\n".encode(encoding))
    assert "+ tenant no\n    daily_tokens: 1000\n" in (await run("apply", "-f", file))[1]
    file.write_text("tenants: [{name: no, daily_tokens: 5}]")
    assert await run("apply", "-f", file) == (0, "~ tenant no\n    daily_tokens: 1000 -> 5\nApplied.\n")


@pytest.mark.parametrize(("text", "cause"), [("tenants: []\ntenants: []", "duplicate key"), ("a: [", "line 1")])
async def test_faulty_yaml_names_the_cause(run, tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    status, printed = await run("apply", "-f", tmp_path / "c.yaml")
    assert status == 1 and cause in printed and "Traceback" not in printed


async def test_the_starter_prints_a_key_that_works_after_a_restart_too(tmp_path, tiny):
    for arguments in (["--model", os.path.relpath(tiny)], []):
        async with as_command(tmp_path, None, *arguments) as site:
            printed = await eventually(lambda: re.search(r"curl .*Bearer (sk-\w+)", (tmp_path / "log").read_text()))
            assert (await User(site, printed[1]).chat()).status == 200
        assert site.process.returncode == 0 and "Traceback" not in (tmp_path / "log").read_text()


async def test_the_generated_key_is_private_and_goes_only_to_its_own_server(tmp_path, upstream):
    async with as_command(tmp_path, {"tenants": [{"name": "a"}]}, key="") as site:
        assert (tmp_path / "admin.key").stat().st_mode & 0o777 == 0o600
        assert (await submeter("--data-dir", tmp_path, "tenants", "show", "a"))[0] == 0
        await eventually(lambda: f"Operator key  in {tmp_path / 'admin.key'}" in (tmp_path / "log").read_text())
        assert "Give a key" in (await submeter("--data-dir", tmp_path, "--url", upstream.url, "tenants"))[1]
        assert "Choose another" in (await submeter("serve", "--port", site.url.rpartition(":")[2]))[1]


async def test_numbers_stay_as_typed_and_a_blank_field_is_not_given(site, run, tmp_path):
    model = "{name: 007, version: 1.10, engine: remote, source: x, url: 'http://127.0.0.1:1'}"
    (file := tmp_path / "c.yaml").write_text(f"models: [{model}]\ntenants:\n- name: a\n  daily_tokens:\n")
    assert (await run("apply", "-f", file))[0] == 0
    assert (await site.operator.ok("GET", "/admin/models/007"))["version"] == "1.10"
    assert (await site.operator.ok("GET", "/admin/tenants/a"))["daily_tokens"] == 20_000


async def test_a_remote_models_name_is_not_taken_for_a_folder(upstream, run):
    printed = (await run("models", "create", "far", "--engine", "remote", "--url", upstream.url, "--source", "./m"))[1]
    assert " ./m " in printed


async def test_a_team_gets_a_cluster_and_a_bill(site, run, clock):
    key = (await site.tenant("team", role="manager")).key
    await run("shapes", "update", "default", "--price-per-hour", "1.50")
    printed = (await run("--key", key, "clusters", "estimate", "--model", "base"))[1]
    assert re.search(r"default +default +1 +units +1 +1 +1.5 +1095", printed)
    create = ["--key", key, "clusters", "create", "own", "--model", "base"]
    asked = re.search(r"`submeter (limits request.*)`", (await run(*create))[1])[1]
    await run("limits", "approve", re.search(r"request-\w+", (await run("--key", key, *asked.split()))[1])[0])
    await run(*create)
    await site.cluster_is("ready", "own")
    created = await run(
        "--key", key, "endpoints", "create", "mine", "--cluster", "own", "--no-async", "--cache", "{mode: standard}"
    )
    assert re.search("mine +team +own +base +no +no +mode: standard", created[1])
    clock.now += 7200
    assert "Total for 2030-06: 3.00" in (await run("--key", key, "bill"))[1]
    assert '"team","own","","default","1","2","hours","1.5","3"' in (await run("bill", "--format", "csv"))[1]


@pytest.mark.parametrize("command", ["--help", "clusters"])
async def test_a_command_that_writes_no_record_starts_without_the_specs(run, command):
    status, printed = await run(command, PYTHONPROFILEIMPORTTIME="1")
    assert status == 0 and "submeter.cli.client" in printed and "submeter.core.specs" not in printed


async def test_a_mistyped_command_gets_a_suggestion():
    assert "'update'" in (await submeter("tenants", "udpate"))[1]


async def test_chat_says_when_a_reply_is_not_whole_and_prints_no_escapes(site, upstream, run):
    await site.set(keywords="Zephyr")
    upstream.script = says("\x1b[2JIt is ", "Zephyr.")
    assert await run("chat", "Hi") == (0, "[2JIt is \nThe reply was cut before a word that this endpoint blocks.\n")
    upstream.script = lambda _: [delta("Half"), DROP]
    status, printed = await run("--url", upstream.url, "chat", "Hi", "-m", "any")
    assert status == 1 and "before the reply was whole" in printed


async def test_a_wrong_path_or_address_is_named_as_the_cause(upstream, run, tmp_path):
    assert await run("files", "upload", tmp_path) == (1, f"Error: {tmp_path}: Is a directory.\n")
    assert "as in http://models.invalid" in (await run("--url", "models.invalid", "models"))[1]
    assert (await run("--url", upstream.url.replace("/v1", "x"), "models"))[1].startswith("Error: Cannot reach")
    upstream.script = lambda _: ["A proxy's sign-in page"]
    assert (await run("--url", upstream.url, "prompt", "x", "--dry-run"))[1].endswith("Is it a Submeter server?\n")
