"""Input that is small to send and costly to take in."""

import io
import json

import pytest
from aiohttp import FormData
from hypothesis import given
from hypothesis import strategies as st

from submeter.core.errors import InvalidRequest
from submeter.core.nesting import MAX_DEPTH, MAX_PARTS, MAX_VALUES, check_nesting
from submeter.jobs import prompt
from submeter.tables.layout import Row, without_blanks
from tests.support.apis import EVERY, among, ask
from tests.support.batches import submit

TEXTS = st.text('"\\[]{},é\u5b22', max_size=6)  # In UTF-16, the last is a quote and a bracket.
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])


@given(st.lists(TEXTS, min_size=1, max_size=4), st.sampled_from([MAX_DEPTH, MAX_DEPTH + 1]), ENCODINGS)
def test_depth_is_exact_whatever_the_strings_hold(texts, depth, encoding):
    value = texts
    for level in range(depth - 1):
        value = {texts[level % len(texts)]: value} if level % 2 else [texts[-1], value]
    data = json.dumps(value, ensure_ascii=False).encode(encoding)
    if depth > MAX_DEPTH:
        with pytest.raises(InvalidRequest, match="nested over"):
            check_nesting(data)
    else:
        check_nesting(data)


async def test_json_that_is_too_deep_or_in_too_many_parts_reaches_no_model(site, upstream):
    team, deep = await site.tenant(), json.loads("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    for way in among(EVERY, "chat", "responses", "messages"):
        assert "nested over" in (await ask(team, way, tools=[{"a": deep}])).error
    for many in ([[]] * MAX_PARTS, [""] * MAX_PARTS, [1] * (MAX_VALUES + 1)):
        body = io.BytesIO(json.dumps({"model": "chat", "prompt": many}).encode())
        assert (await team.call("POST", "/v1/completions", data=body)).code == (413, "body_too_large")
    assert not upstream.bodies


async def test_a_refusal_does_not_repeat_all_that_it_was_sent(site):
    for path in ("/v1/completions", "/v1/batches"):
        answer = await site.operator.call("POST", path, {"x" * 100_000: 1})
        assert answer.status == 400 and len(answer.text) < 2000


async def test_a_keyword_search_does_not_hold_back_without_end(site, upstream):
    await site.set(keywords="big deal")
    team = await site.tenant()
    for text in ("\\" * 300_000, "big" + " " * 300_000):
        assert "in a row" in (await team.chat(text)).message
    assert (await team.chat("big" + " " * 65_536 + "deal")).code == (400, "keywords_filter_violation_error")
    assert (await team.chat("big \\ " * 30_000)).status == 200


async def test_a_file_of_blank_lines_and_a_huge_adapter_config_are_refused(site):
    team = await site.tenant()
    assert "empty rows" in (await submit(team, b"\n" * (2**20 + 1))).errors.data[0].message
    form = FormData({"model": "base"})
    for name in ("config", "weights"):
        form.add_field(name, io.BytesIO(b" " * (2**20 + 1)), filename=name)
    assert (await team.call("POST", "/v1/custom-models", data=form)).status == 413


def test_empty_rows_of_a_table_are_bounded():
    with pytest.raises(InvalidRequest, match="empty rows"):
        list(without_blanks(Row(number, []) for number in range(2**20 + 1)))


@pytest.mark.parametrize(
    "repeating", ["'a' WITH METADATA", "'{long}' USING a, b, c", f"'a' AS {'b' * 300_000}"], ids=len
)
def test_all_that_a_query_repeats_counts_towards_its_size(repeating):
    given = f"GIVEN long = '{'a' * (300_000 if 'META' in repeating else 100_000)}', n = ARRAY[{'1, ' * 999}1]"
    assert len(prompt.rows(prompt.parse(f"PROMPT '{{n}}' {given}"))) == 1000
    with pytest.raises(InvalidRequest, match="Use fewer rows"):
        prompt.rows(prompt.parse(f"PROMPT {repeating} {given}"))


async def test_an_upload_is_not_taken_for_json_by_its_boundary(site):
    headers = {"Content-Type": "multipart/form-data; boundary=json"}
    file = await site.operator.sdk.files.create(file=("a.txt", b"[" * 1000), purpose="user_data", extra_headers=headers)
    assert file.bytes == 1000
