"""Loads the eager runner's backends, and compares their logits."""

import itertools

import numpy as np
import pytest
import torch

from submeter.core.worker import WorkerSpec
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.loader import load_checkpoint, load_runner, load_torch_runner
from tests.support.models import PIECES

TOKEN_IDS = np.random.default_rng(0).integers(0, len(PIECES), (2, 200)).tolist()
BACKENDS = [
    "kernels",
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]
"""The Numba kernels, and plain torch on each device."""


def load_eager_runner(source, cache_dir, backend="kernels", **fields):
    fields = {"device": "cpu", "kv_cache_tokens": 1024} | fields
    spec = WorkerSpec(source=str(source), revision=None, secret="", cache_dir=str(cache_dir), **fields)
    checkpoint = load_checkpoint(spec)
    if backend == "kernels":
        return load_runner(spec, checkpoint, Tokenizer(checkpoint.directory))
    return load_torch_runner(spec, checkpoint, backend, memory_bytes=2**33)


def make_sequence(token_ids, block_ids, adapter=None, computed_count=0):
    sequence = Sequence(token_ids, adapter=adapter)
    sequence.block_ids, sequence.computed_count = list(block_ids), computed_count
    return sequence


def compute_all_logits(runner, prompts, chunk_starts=()):
    """Runs prompts of one length in one batch, in chunks, on blocks that are out of order."""
    chunks = []
    for start, end in itertools.pairwise([0, *chunk_starts, len(prompts[0])]):
        sequences = [make_sequence(ids, range(15 - index, 0, -2), None, start) for index, ids in enumerate(prompts)]
        batch = ForwardBatch.from_sequences(dict.fromkeys(sequences, end - start), all_logits=True)
        chunks.append(np.split(runner.compute_logits(batch), len(prompts)))
    return np.concatenate(chunks, axis=1)


def compute_mean_kl(expected_logits, actual_logits):
    expected, actual = (torch.as_tensor(logits).log_softmax(-1) for logits in (expected_logits, actual_logits))
    return (expected.exp() * (expected - actual)).sum(-1).mean()
