import asyncio
import csv
import json

import pytest

from tests.support.site import eventually, submeter
from tests.support.upstream import DROP, HANG, says, words

BOTH = "PROMPT 'A {code}', 'B {code}' AS b USING chat, other GIVEN SELECT * FROM sheet LIMIT {}"


def ask(user, query, **fields):
    return user.call("POST", "/v1/prompt", {"query": query, **fields})


@pytest.fixture
async def team(site):
    await site.operator.ok("POST", "/admin/endpoints", {"name": "other", "cluster": "pool", "shared": True})
    team = await site.tenant(requests_per_minute=50)
    data = "code;n\r\n" + "".join(f"{n:03};{n}\r\n" for n in range(700))
    await team.sdk.files.create(file=("Sheet.CSV", data.encode("utf-8-sig")), purpose="dataset")
    return team


async def test_the_whole_product_is_checked_before_any_model_is_called(team, upstream):
    upstream.script = lambda body: words(body, 3)
    refusal = await ask(team, BOTH.replace("{}", "40"))
    assert refusal.code == (429, "daily_token_limit_exceeded") and not upstream.bodies
    assert "20,480 expected (2 templates x 2 models x 40 rows x 128 tokens)" in refusal.message
    rows = (await ask(team, BOTH.replace("{}", "39")))["rows"]
    assert len(rows) == 156 and await team.quota() == (156 * 3, 0)
    expected = {"sample_index": 7, "template": "b", "model": "other", "prompt": "B 007", "response": " w w w"}
    assert rows[31] == expected | {"finish_reason": "stop", "tokens": 3}


async def test_it_is_reserved_once_and_freed_when_the_client_leaves(team, upstream):
    upstream.script = lambda _: [HANG]
    query = asyncio.create_task(ask(team, BOTH.replace("{}", "39")))
    await eventually(lambda: upstream.open == 48)
    assert await team.quota() == (0, 19_968) and (await team.chat()).status == 429
    query.cancel()
    assert await team.settled() == 0


async def test_a_refused_row_does_not_spoil_the_others(site, team):
    await site.set(keywords="Acme")
    rows = (await ask(team, "prompt '{x}' with metadata given x = array['Acme', 'fine']"))["rows"]
    assert [(row["finish_reason"], row["given"]) for row in rows] == [
        ("error", {"x": "Acme"}),
        ("length", {"x": "fine"}),
    ]
    assert (await ask(team, "PROMPT 'Acme'", stream=True)).code == (400, "keywords_filter_violation_error")


async def test_a_dataset_is_its_tenants_alone(site, team):
    assert (await ask(await site.tenant(), BOTH.replace("{}", "1"))).code == (400, "dataset_not_found")
    assert (await ask(team, "PROMPT '{x}' GIVEN SELECT * FROM \"/etc/passwd\"")).code == (400, "dataset_not_found")


async def test_a_large_query_runs_as_a_batch_whose_output_is_its_rows(site, team):
    query = "PROMPT '{code}' OPTIONS (max_new_tokens=2) GIVEN SELECT * FROM sheet"
    await site.set(keywords="005")
    status, printed = await submeter("--url", site.url, "--key", team.key, "prompt", query, "--json")
    rows = json.JSONDecoder().raw_decode(printed[printed.index("[") :])[0]
    assert status == 1 and "runs as a batch" in printed and "1 of 700 rows failed" in printed
    assert [row["prompt"] for row in rows] == [f"{n:03}" for n in range(700)] and await team.quota() == (1398, 0)
    await site.set(**{"async": False})
    assert (await ask(team, query)).code == (400, "async_disabled")


async def test_the_command_takes_a_file_and_writes_cells_that_are_no_formulas(site, team, upstream, tmp_path):
    upstream.script = says("=1+1")
    (tmp_path / "my cities.csv").write_text("city\nRome\nOslo\n")
    run = [
        "--url",
        site.url,
        "--key",
        team.key,
        "prompt",
        "PROMPT 'In {city}';",
        "--dataset",
        tmp_path / "my cities.csv",
    ]
    printed = (await submeter(*run, "--dry-run"))[1]
    assert "1 template x 1 model x 2 rows x 128 tokens = 256" in printed and "20,000 of" in printed
    assert not upstream.bodies and (await submeter(*run, "-o", tmp_path / "out.csv"))[0] == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["prompt"], row["response"]) for row in rows] == [("In Rome", "'=1+1"), ("In Oslo", "'=1+1")]
    assert len((await team.ok("GET", "/v1/files"))["data"]) == 1


async def test_one_question_to_a_real_model(smol):
    query = "PROMPT 'What is the capital of Italy?' OPTIONS (max_new_tokens=32, temperature=0)"
    status, printed = await submeter("--url", smol.url, "--key", (await smol.tenant()).key, "prompt", query)
    assert status == 0 and "Rome" in printed


async def test_a_failed_attempt_costs_a_query_nothing(site, upstream):
    team = await site.tenant(daily_tokens=20)
    upstream.script = lambda body: words(body) if len(upstream.bodies) > 2 else [*list(words(body))[:9], DROP]
    rows = (await ask(team, "PROMPT 'a', 'b' OPTIONS (max_new_tokens=10)"))["rows"]
    assert [row["tokens"] for row in rows] == [10, 10] and await team.quota() == (20, 0)


async def test_a_dataset_given_by_id_is_the_one_that_is_read(team):
    first, _ = [await team.sdk.files.create(file=("d.csv", f"x\n{x}".encode()), purpose="dataset") for x in "ab"]
    for query in ("PROMPT '{x}'; -- all", "PROMPT '{x}' GIVEN SELECT * FROM d"):
        assert (await ask(team, query, dataset_file_id=first.id))["rows"][0]["prompt"] == "a"
