"""The chat worker's HTTP routes, on a fake runner that overlaps steps."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp.test_utils import TestClient, TestServer

from submeter.core import wire
from submeter.core.errors import InvalidRequest, ReplicaFailed
from submeter.core.replies import join
from submeter.core.worker import WorkerSpec
from submeter.engine.core.model_runner import NON_FINITE_LOGITS
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.config import ModelConfig
from submeter.engine.output.output_router import OutputRouter
from submeter.engine.output.response_parser import ResponseParser
from submeter.engine.server.generation_service import GenerationService
from submeter.engine.server.http_server import create_application
from tests.engine.adapters.test_adapter_files import MODEL_CONFIG
from tests.support.fake_runner import FakeRunner
from tests.support.models import PIECES, write_tokenizer

TOOLS = [{"type": "function", "function": {"name": "f"}}]
ALPHABET_IDS = [PIECES.index(letter) for letter in "abcdefghij"]


def predict_next_letter(token_ids):
    return ALPHABET_IDS[(ALPHABET_IDS.index(token_ids[-1]) + 1) % 10 if token_ids[-1] in ALPHABET_IDS else 0]


@pytest.fixture
def runner():
    return FakeRunner(predict=predict_next_letter)


@pytest.fixture
def service(tmp_path, runner):
    write_tokenizer(tmp_path)
    spec = WorkerSpec(source="fake", revision=None, secret="secret", cache_dir=str(tmp_path))
    config = ModelConfig.from_dict(MODEL_CONFIG | {"vocab_size": len(PIECES)})
    service = GenerationService(spec, config, Tokenizer(tmp_path), runner)
    service.application = create_application(spec, service, set())
    return service


@contextlib.asynccontextmanager
async def serve(service):
    """Leaving the block waits for the model thread, so a wait that hangs fails the test by its timeout."""
    with ThreadPoolExecutor(1) as model_thread:
        service_task = asyncio.create_task(service.run(model_thread))
        server = TestServer(service.application)
        try:
            async with TestClient(server, headers={"Authorization": "Bearer secret"}) as client:
                yield client
        finally:
            service.stop()
            await service_task


async def start_chat(client, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3000} | fields
    return await client.post("/v1/chat/completions", json=body)


async def complete_chat(client, **fields):
    events = (await (await start_chat(client, **fields)).read()).split(b"\n\n")
    chunks = [wire.read_chunk(event.removeprefix(b"data: ")) for event in events if event.startswith(b"data: {")]
    choices = join(delta for chunk in chunks for delta in chunk.pieces)
    return [(choice.text, choice.finish_reason) for choice in choices], chunks[-1].usage.completion_tokens


async def assert_still_serving(client):
    assert await complete_chat(client, max_tokens=12, n=2) == ([("abcdefghijab", "length")] * 2, 24)


async def test_the_models_route_reports_the_precision(service):
    async with serve(service) as client:
        assert (await (await client.get("/v1/models")).json())["data"][0]["precision"] == "float32"


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
async def test_tokens_after_a_stop_string_are_discarded_and_not_counted(service, fields):
    async with serve(service) as client:
        assert await complete_chat(client, stop="ef", **fields) == ([("abcd", "stop")], 6)
        await assert_still_serving(client)


async def test_a_mask_is_requested_for_each_token_only_under_a_grammar(service, runner):
    async with serve(service) as client:
        await assert_still_serving(client)
        assert not runner.token_masks
        await complete_chat(client, tools=TOOLS, tool_choice="required", max_tokens=3)
    assert [int.from_bytes(mask, "little") for mask in runner.token_masks] == [1 << PIECES.index(c) for c in "<to"]
    assert {len(mask) for mask in runner.token_masks} == {-(-len(PIECES) // 32) * 4}


async def test_a_parser_exception_fails_one_request_and_releases_the_model_thread(service, monkeypatch):
    async with serve(service) as client:
        with monkeypatch.context() as patch, pytest.raises(ReplicaFailed):
            patch.setattr(ResponseParser, "parse_token", lambda *_: 1 / 0)
            await complete_chat(client, tools=TOOLS, n=2)
        await assert_still_serving(client)


async def test_non_finite_logits_fail_the_request_with_a_reason(service, runner):
    async with serve(service) as client:
        runner.predict = lambda _: NON_FINITE_LOGITS
        with pytest.raises(InvalidRequest, match="overflowed"):
            await complete_chat(client, tools=TOOLS)
        runner.predict = predict_next_letter
        await assert_still_serving(client)


@pytest.mark.parametrize("event", ["disconnect", "shutdown"])
async def test_a_wait_for_a_mask_that_never_comes_is_released(service, monkeypatch, event):
    has_output = asyncio.Event()
    async with serve(service) as client:
        with monkeypatch.context() as patch:
            patch.setattr(OutputRouter, "route_outputs", lambda *_: has_output.set())
            response = await start_chat(client, tools=TOOLS)
            await has_output.wait()
        if event == "shutdown":
            service.stop()
        response.close()
        if event == "disconnect":
            await assert_still_serving(client)
