"""The GPU's embedding path, run on the CPU."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from submeter.core.requests import EmbeddingRequest
from submeter.core.worker import WorkerSpec
from submeter.engine.pooling import gpu_loader
from submeter.engine.pooling.config import PoolingConfig
from submeter.engine.pooling.pooler import pool_hidden_states
from submeter.engine.pooling.request_processor import EmbeddingRequestProcessor
from submeter.engine.pooling.torch_encoder import group_by_length
from tests.support.encoders import TEXTS, write_tiny_encoder

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture
def embed_texts(tmp_path, monkeypatch):
    """Returns a function that loads the model in `tmp_path`, and returns its encoder and the embeddings of `TEXTS`."""
    monkeypatch.setattr(gpu_loader, "limit_gpu_memory", lambda _, budget_gb: int(budget_gb * 2**30))
    monkeypatch.setattr(gpu_loader, "report_out_of_memory", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)

    def embed_texts(**fields):
        spec = WorkerSpec(source="", revision=None, secret="", cache_dir="", gpu_memory_gb=0.05, **fields)
        config = PoolingConfig.from_directory(tmp_path)
        processor = EmbeddingRequestProcessor(tmp_path, config, config.max_tokens)
        encoder = gpu_loader.load_gpu_encoder(spec, tmp_path, config, processor, "cpu")
        return encoder, encoder.embed_texts(processor.tokenize_inputs(EmbeddingRequest(model="", input=TEXTS)))

    return embed_texts


def test_every_pooling_mode_equals_sentence_transformers(tmp_path, embed_texts):
    write_tiny_encoder(tmp_path, POOLING_MODES, initializer_range=0.2)
    encoder, actual = embed_texts(precision="exact")
    assert (encoder.precision, encoder.fallback_reason) == ("float32", "")
    np.testing.assert_allclose(actual, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(("initializer_range", "precision"), [(0.02, "bfloat16"), (2.0, "float32")])
def test_bfloat16_is_used_only_where_it_agrees_with_float32(tmp_path, embed_texts, initializer_range, precision):
    write_tiny_encoder(tmp_path, ("cls",), initializer_range)
    encoder, actual = embed_texts()
    assert (encoder.precision, "differs from float32" in encoder.fallback_reason) == (precision, precision == "float32")
    assert (actual * embed_texts(precision="exact")[1]).sum(1).min() > 0.999
    assert 512 < encoder.step_tokens < gpu_loader.MAX_STEP_TOKENS


def test_numpy_and_torch_pool_alike():
    fields = {"hf_config": {}, "max_tokens": 5, "prompt_prefix": "", "lower_case": False, "normalize": True}
    config = PoolingConfig(pooling_modes=POOLING_MODES, **fields)
    hidden_states, mask = torch.randn(2, 5, 4), torch.tensor([[1.0, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    actual = pool_hidden_states(np, config, hidden_states.numpy(), mask.numpy())
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, pool_hidden_states(torch, config, hidden_states, mask), atol=1e-6)


@given(st.lists(st.integers(1, 512), min_size=1, max_size=200), st.sampled_from([512, 16_384]))
def test_grouping_bounds_the_size_and_the_padding_of_each_pass(lengths, max_padded_tokens):
    groups = group_by_length(lengths, max_padded_tokens)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        padded_count = len(group) * max(lengths[index] for index in group)
        padding = padded_count - sum(lengths[index] for index in group)
        assert padded_count <= max_padded_tokens and padding <= max(padded_count / 4, max_padded_tokens / 16)
