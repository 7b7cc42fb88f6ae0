import asyncio
import json
import logging
import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy.exc import StatementError

from submeter.gateway.metrics import Metrics
from submeter.logs import configure_logs
from submeter.settings import Settings
from tests.support.application import opened_up
from tests.support.browser import signed_in
from tests.support.site import ADMIN, config_for, in_process, remote
from tests.support.upstream import DROP, delta, says

DASHBOARD = Path(__file__).parents[2] / "examples" / "grafana.json"
PROMPT = "Confidential words"


class Scrape(list):
    def __call__(self, name, **labels):
        return sum(
            each.value for each in self if each.name == f"submeter_{name}" and each.labels.items() >= labels.items()
        )

    @property
    def tenants(self):
        return {each.labels["tenant"] for each in self if "tenant" in each.labels}


async def scrape(user):
    answer = await user.call("GET", "/metrics")
    assert answer.status == 200
    return Scrape(sample for family in text_string_to_metric_families(answer.text) for sample in family.samples)


async def test_metrics_tell_what_happened_and_feed_the_dashboard(site, upstream):
    await site.set(cache={"mode": "standard"})
    a, b = await site.tenant("a", role="manager"), await site.tenant("b", daily_tokens=1)
    for caller in (a, a, b, site.stranger):
        await caller.chat(max_tokens=3)
    await a.call("GET", "/v1/files/nope")
    go = asyncio.Event()
    upstream.script = lambda _: [delta("Hi"), go, DROP]
    async with a.stream() as response:
        assert (await scrape(site.stranger))("queue_requests", state="running") == 1
        go.set()
        await response.read()

    public, own, whole = [await scrape(user) for user in (site.stranger, await signed_in(a), site.operator)]
    assert (public.tenants, own.tenants, whole.tenants) == (set(), {"a"}, {"a", "b", "operator"})
    assert [public("tokens_total", kind=kind) for kind in ("completion", "saved")] == [4, 10]
    assert [public("requests_total", outcome=outcome) for outcome in ("completed", "failed")] == [2, 1]
    assert [public("cache_lookups_total", result=result) for result in ("hit", "miss")] == [1, 2]
    assert (public("request_seconds_count"), public("first_token_seconds_bucket", le="+Inf")) == (3, 2)
    assert 0 < public("first_token_seconds_sum") < public("request_seconds_sum")
    assert (public("replicas"), public("replicas", state="ready"), public("queue_requests")) == (1, 1, 0)
    assert [public("errors_total", status=status) for status in ("200", "401", "404", "429")] == [1, 1, 1, 1]
    assert whole("tenant_errors_total", tenant="b", code="daily_token_limit_exceeded") == 1
    assert (await b.call("GET", "/metrics")).status == 403

    queries = [target for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    assert set(re.findall(r"submeter_\w+", DASHBOARD.read_text())) <= {each.name for each in whole}
    for query in queries:
        exported = {label for each in whole if each.name + "{" in query["expr"] for label in each.labels}
        used = re.findall(r"(\w+)!?=", query["expr"]) + re.findall(r"{{(\w+)}}", query["legendFormat"])
        assert set(used) - {"job", "instance"} <= exported, query


async def test_one_scrape_covers_every_worker_and_never_falls(tmp_path, upstream, clock):
    async with opened_up(tmp_path, config_for(remote(upstream)), clock, SUBMETER_WORKERS="2") as site:
        await site.ready()
        settings = site.services.settings

        second = replace(settings, environment=settings.environment | {"SUBMETER_WORKER": "1"})
        other, waiting = Metrics(second, clock), {("queue_requests", "operator", "base", "waiting"): 5}
        other.count_error("", 401, "invalid_api_key")
        other.publish(waiting)
        other.count_error("", 401, "invalid_api_key")
        await site.stranger.chat()

        async def figures():
            page = await scrape(site.stranger)
            return [page(name) for name in ("errors_total", "queue_requests", "workers", "replicas")]

        assert await figures() == [2, 5, 2, 1]
        assert other.gather(waiting)["errors", "", "401", "invalid_api_key"] == 3
        clock.now += 60
        assert await figures() == [3, 0, 1, 1]
        Metrics(second, clock).publish({})
        assert await figures() == [3, 0, 2, 1]


@pytest.fixture
def logging_as(capfd):
    """Configures the log as the server's command does, and gives a way to read it."""
    loggers = [logging.getLogger(name) for name in ("", "submeter", "submeter.requests")]
    before = [(logger.handlers[:], logger.level) for logger in loggers]

    def configure(**options):
        configure_logs(Settings.read(admin_key=ADMIN, **options))
        return lambda: capfd.readouterr().err

    yield configure
    logging.captureWarnings(False)
    for logger, (handlers, level) in zip(loggers, before, strict=True):
        logger.handlers = handlers
        logger.setLevel(level)


async def test_the_log_follows_requests_and_holds_no_prompt_or_key(tmp_path, upstream, clock, logging_as, monkeypatch):
    def fail(*_, **__):
        logging.getLogger("submeter.test").warning("A stage quotes %s, %s and 'Bearer Confidential'", team.key, ADMIN)
        raise ExceptionGroup(PROMPT, [KeyError(PROMPT)]) from StatementError("No", "INSERT", [PROMPT], None)

    read, upstream.script = logging_as(), says(PROMPT)
    async with opened_up(tmp_path, config_for(remote(upstream)), clock) as site:
        team = await (await site.ready()).tenant("a")
        browser = await signed_in(team)
        answers = [
            await browser.chat(PROMPT),
            await team.chat(PROMPT, model=PROMPT),
            await team.call("GET", f"/v1/files/{PROMPT}?key={team.key}&q={PROMPT}"),
            await site.stranger.call("GET", f"/{PROMPT}?{PROMPT}"),
            await team.call("POST", "/v1/prompt", {"query": [PROMPT]}),
        ]
        monkeypatch.setattr(site.services.access, "route", fail)
        answers += [await team.chat(PROMPT), await team.call("GET", "/v1/models/chat")]
        probe = await site.stranger.call("GET", "/health")
    text = read()
    assert not any(secret in text for secret in ("Confidential", team.key, ADMIN, *browser.cookies.values()))
    lines = [json.loads(line) for line in text.splitlines()]
    own = [[line for line in lines if line.get("request_id") == each.headers["x-request-id"]] for each in answers]
    assert [len(each) for each in own] == [1, 1, 1, 1, 1, 3, 3]
    assert [(each[-1]["route"], each[-1]["status"], each[-1].get("code")) for each in own] == [
        ("/v1/chat/completions", 200, None),
        ("/v1/chat/completions", 404, "model_not_found"),
        ("/v1/files/{file_id}", 404, "not_found"),
        (None, 401, "invalid_api_key"),
        ("/v1/prompt", 400, "invalid_request_error"),
        ("/v1/chat/completions", 500, "internal_error"),
        ("/v1/models/{name}", 500, "internal_error"),
    ]
    assert (own[0][0]["caller"][:2], own[0][0]["endpoint"], own[0][0]["completion_tokens"]) == ("a/", "chat", 1)
    assert all(word in own[5][1]["traceback"] for word in ("in fail", "StatementError", "KeyError"))
    assert probe.headers["x-request-id"] not in text


def test_the_log_can_be_text(logging_as):
    read = logging_as(log_format="text")
    logging.getLogger("submeter.test").error("It failed", exc_info=OSError("No space left"))
    assert re.fullmatch(r"[\d:]{8} ERROR It failed\nOSError: No space left\n", read())


async def test_traces_reach_a_collector(tmp_path, upstream, clock, monkeypatch):
    bodies, trace, parent = [], "ab" * 16, "cd" * 8

    async def collect(request):
        bodies.append(await request.read())
        return web.Response()

    (collector := web.Application()).router.add_post("/v1/traces", collect)
    await (runner := web.AppRunner(collector)).setup()
    await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
    async with in_process(tmp_path, config_for(remote(upstream)), clock) as site:
        team = await (await site.ready()).tenant("a")
        answer = await team.chat(PROMPT, {"traceparent": f"00-{trace}-{parent}-01"}, max_tokens=3)
        unsampled = await team.chat(PROMPT, {"traceparent": f"00-{trace}-{parent}-00"})
        await team.call("GET", f"/v1/files/{PROMPT}?q={PROMPT}", headers={"traceparent": "nonsense"})
    await runner.cleanup()

    sent = b"".join(bodies)
    assert not any(text.encode() in sent for text in ("Confidential", team.key, unsampled.headers["x-request-id"]))
    groups = ExportTraceServiceRequest.FromString(sent).resource_spans
    spans = {span.name: span for group in groups for scope in group.scope_spans for span in scope.spans}
    span = spans["chat chat"]
    assert (span.trace_id.hex(), span.parent_span_id.hex(), "GET /v1/files/{file_id}" in spans) == (trace, parent, True)
    attributes = {each.key: each.value.ListFields()[0][1] for each in span.attributes}
    expected = {"gen_ai.usage.output_tokens": 3, "gen_ai.response.model": "base", "submeter.tenant": "a"}
    assert attributes.items() >= (expected | {"submeter.request_id": answer.headers["x-request-id"]}).items()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert not Settings.read().traces
