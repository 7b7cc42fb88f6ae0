"""An embedding worker on a CUDA device. It needs no network and no shared fixtures."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from aiohttp.test_utils import TestClient, TestServer
from sentence_transformers import SentenceTransformer

from submeter.core.errors import InvalidRequest
from submeter.core.worker import WorkerSpec
from submeter.engine.server.embedding_service import load_embedding_service
from submeter.engine.server.http_server import create_application
from tests.support.encoders import TEXTS, write_tiny_encoder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def model_directory(tmp_path):
    write_tiny_encoder(tmp_path, ("mean", "max"))
    yield tmp_path
    torch.cuda.set_per_process_memory_fraction(1.0)


def make_spec(directory, **fields):
    fields = {"kind": "embedding", "revision": None, "secret": "secret", "device": "cuda"} | fields
    return WorkerSpec(source=str(directory), cache_dir=str(directory / "cache"), **fields)


async def request_embeddings(spec, texts):
    """Returns the worker's precision and its embeddings."""
    with ThreadPoolExecutor(1) as model_thread:
        service = await asyncio.get_running_loop().run_in_executor(model_thread, load_embedding_service, spec)
        service_task = asyncio.create_task(service.run(model_thread))
        server = TestServer(create_application(spec, service, set()))
        async with TestClient(server, headers={"Authorization": f"Bearer {spec.secret}"}) as client:
            models = await (await client.get("/v1/models")).json()
            response = await (await client.post("/v1/embeddings", json={"model": "m", "input": texts})).json()
        service.stop()
        await service_task
    return models["data"][0]["precision"], np.array([item["embedding"] for item in response["data"]])


@pytest.mark.parametrize(
    ("precision", "expected_precision", "min_cosine"), [("auto", "bfloat16", 0.999), ("exact", "float32", 0.99999)]
)
def test_a_large_batch_agrees_with_sentence_transformers(model_directory, precision, expected_precision, min_cosine):
    texts = [text[: 1 + index] for index in range(140) for text in TEXTS]
    actual_precision, actual = asyncio.run(request_embeddings(make_spec(model_directory, precision=precision), texts))
    expected = SentenceTransformer(str(model_directory), device="cpu").encode(texts)
    assert actual_precision == expected_precision and (actual * expected).sum(1).min() >= min_cosine


def test_too_small_a_budget_fails_the_start_with_a_reason(model_directory):
    torch.cuda.empty_cache()
    with pytest.raises(InvalidRequest, match="gpu_memory_gb"):
        load_embedding_service(make_spec(model_directory, gpu_memory_gb=0.5))
