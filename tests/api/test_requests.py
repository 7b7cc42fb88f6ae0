import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.core.errors import InvalidRequest
from submeter.core.requests import MAX_BODY_BYTES, ChatRequest, parse
from tests.support.site import HELLO


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 5, "max_completion_tokens": 6},
        {"temperature": 3},
        {"n": 129},
        {"messages": []},
        {"messages": [{"role": "wizard"}]},
        {"top_logprobs": 2},
        {"logit_bias": {"word": 1}},
        {"priority": -1},
        {"cache_salt": "another tenant's"},
        {"n_predict": 10_000},
        {"store": True},
    ],
)
async def test_a_bad_field_is_refused_by_name(site, upstream, fields):
    answer = await (await site.tenant()).chat(**fields)
    assert (answer.status, answer["error"]["param"]) == (400, next(iter(fields)))
    assert not upstream.bodies


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/admin/tenants", "/admin/apply"])
@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"name": "\\ud800"}', b'{"metadata":{"a":' + b"[" * 10**5]
)
async def test_a_broken_body_is_a_400(site, path, body):
    answer = await site.operator.call("POST", path, data=body, headers={"Content-Type": "application/json"})
    assert (answer.status, answer["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("path", ["/v1/completions", "/admin/apply"])
@pytest.mark.parametrize("chunked", [None, True])
async def test_a_huge_body_is_refused(site, path, chunked):
    answer = await site.operator.call("POST", path, data=io.BytesIO(b" " * (MAX_BODY_BYTES + 1)), chunked=chunked)
    assert answer.code == (413, "body_too_large")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_body_is_measured_before_it_is_validated(site, encoding):
    for inner, code in (("[" * 100 + "]" * 100, "nested_too_deeply"), (f"[{'1,' * 100_000}1]", "body_too_large")):
        body = f'{{"\u2200": {inner}}}'.encode(encoding)
        answer = await site.operator.call(
            "POST", "/v1/batches", data=body, headers={"Content-Type": "application/json"}
        )
        assert answer["error"]["code"] == code


async def test_unknown_routes_and_endpoints_answer_in_the_same_form(site):
    team = await site.tenant()
    assert (await team.chat(model="nope")).code == (404, "model_not_found")
    assert "/docs" in (await team.call("GET", "/v1/nope")).message


async def test_metrics_count_tokens_and_name_no_tenant(site):
    await (await site.tenant("secret-team")).chat(max_tokens=3)
    page = (await site.stranger.call("GET", "/metrics")).text
    assert 'submeter_tokens_total{kind="completion",model="base"} 3.0' in page
    assert "secret-team" not in page


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


@given(st.dictionaries(st.sampled_from(ChatRequest.__struct_fields__), VALUES, max_size=2))
def test_any_json_is_a_request_or_a_refusal(fields):
    try:
        request = parse(json.dumps({"model": "chat", "messages": HELLO} | fields).encode(), ChatRequest)
    except InvalidRequest as refusal:
        assert refusal.param in fields or "not valid JSON" in refusal.message
    else:
        assert 1 <= request.choices <= 128


async def test_a_newcomers_mistakes_are_answered_with_the_right_way(site):
    team, operator = await site.tenant("a", role="manager", limits={"units": 4}), site.operator
    embedder = {"name": "e", "kind": "embedding", "engine": "remote", "url": site.url, "source": "e"}
    for advice, who, *request in (
        ("ends in /v1", team, "POST", "/chat/completions", {}),
        ("/v1/responses", team, "POST", "/v1/chat/completions", {"model": "chat", "messages": HELLO, "store": True}),
        ("like 2030-01.", team, "GET", "/admin/bill?month=June"),
        ("like 2030-01-31.", team, "GET", "/admin/usage?since=yesterday"),
        ("2030-01-31T00:00Z", team, "POST", "/admin/tenants/a/keys", {"expires_at": "2040-01-31"}),
        ("new total", team, "POST", "/admin/tenants/a/limit-requests", {"limit": "units", "units": 4}),
        ("submeter models list", team, "POST", "/admin/clusters", {"name": "own", "model": "nope"}),
        ("{name: value}", operator, "PATCH", "/admin/tenants/a", {"limits": "units=2"}),
        ("its own kind", operator, "POST", "/admin/models", embedder | {"successor": "base"}),
    ):
        assert advice in (await who.call(*request)).message
