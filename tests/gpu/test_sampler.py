import math
from array import array

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from submeter.engine.core.model_runner import NON_FINITE_LOGITS
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.core.sequence import Sequence
from submeter.engine.gpu.sampler import sample_tokens
from tests.gpu.support import DEVICE, HAS_GPU, build_launcher, ignore_interpreter_warnings

pytestmark = ignore_interpreter_warnings

VOCAB_SIZE = 9000
TOKEN_IDS = [3, 4100, 4700, 8999]
DRAW_COUNT = 4000 if HAS_GPU else 60


def build_logits(probabilities=(0.1, 0.4, 0.3, 0.2)):
    logits = torch.full((VOCAB_SIZE,), -math.inf)
    logits[TOKEN_IDS] = torch.tensor(probabilities).log()
    return logits


def sample_rows(rows, sequences, seen_tokens=None):
    """The logits are in reverse order, so that a row's index is not its sequence's."""
    logits, logit_rows = torch.stack(rows[::-1]).to(DEVICE), list(enumerate(sequences[::-1]))[::-1]
    token_ids = torch.zeros(len(rows), dtype=torch.int32, device=DEVICE)
    return sample_tokens(build_launcher(), logits, logit_rows, token_ids, {} if seen_tokens is None else seen_tokens)()


def draw_tokens(logits, count, **fields):
    sequences = [Sequence([0], SamplingParams(seed=(1, index), **fields)) for index in range(count)]
    return sample_rows([logits] * count, sequences).token_ids


@pytest.mark.parametrize(("temperature", "expected"), [(1, [1, 4, 3, 2]), (0.3, [0.01, 1, 0.383, 0.099])])
def test_tokens_are_drawn_in_proportion_to_their_probabilities(temperature, expected):
    counts = np.bincount(draw_tokens(build_logits(), DRAW_COUNT, temperature=temperature), minlength=VOCAB_SIZE)
    assert counts[TOKEN_IDS].sum() == DRAW_COUNT
    np.testing.assert_allclose(
        counts[TOKEN_IDS] / DRAW_COUNT, np.divide(expected, sum(expected)), atol=1.2 / DRAW_COUNT**0.5
    )


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.45}, [TopPLogitsWarper(0.45)]),
        ({"top_p": 0}, [TopKLogitsWarper(1)]),
        ({"top_k": 4, "top_p": 0.4}, [TopKLogitsWarper(4), TopPLogitsWarper(0.4)]),
        ({"min_p": 0.85}, [MinPLogitsWarper(0.85)]),
    ],
)
def test_truncation_keeps_the_tokens_that_transformers_keeps(fields, warpers):
    logits = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits[[10, 8500, 4096, 5000, 77, 8191]] = 15 - 0.1 * torch.arange(6)
    scores = logits[None]
    for warper in warpers:
        scores = warper(None, scores)
    assert set(draw_tokens(logits, DRAW_COUNT // 5, **fields)) == set(scores[0].isfinite().nonzero().flatten().tolist())


def test_each_row_of_a_batch_follows_its_own_parameters():
    def build_sequence(outputs=(), mask=None, **fields):
        sequence = Sequence([4700], SamplingParams(temperature=0, **fields), wait_for_token_mask=lambda: mask)
        sequence.token_ids += array("i", outputs)
        return sequence

    mask = np.packbits(np.isin(np.arange(9024), [3, 8999]), bitorder="little").tobytes()
    cases = [
        (build_sequence(), 4100),
        (build_sequence([4100, 4100], presence_penalty=0.2), 4100),
        (build_sequence([4100], presence_penalty=0.5), 4700),
        (build_sequence([4100, 4100], frequency_penalty=0.2), 4700),
        (build_sequence([4100, 4100], repetition_penalty=1.5), 4100),
        (build_sequence([4100], repetition_penalty=2), 8999),
        (build_sequence(logit_bias={4100: -100, 3: 1.2}), 3),
        (build_sequence(mask=mask, logit_bias={4100: 100}, top_logprobs=2), 8999),
        (build_sequence(top_logprobs=0), 4100),
    ]
    output = sample_rows([build_logits()] * len(cases), [sequence for sequence, _ in cases])
    assert output.token_ids == [expected for _, expected in cases]
    assert output.logprobs.keys() == {7, 8} and output.logprobs[8].top_logprobs == []
    assert math.exp(output.logprobs[7].logprob) == pytest.approx(0.2)
    top = {token_id: math.exp(logprob) for token_id, logprob in output.logprobs[7].top_logprobs}
    assert top == pytest.approx({4100: 0.4, 4700: 0.3})


def test_a_seed_selects_the_same_token_in_any_batch():
    logits = torch.zeros(VOCAB_SIZE)
    together = draw_tokens(logits, 4)
    alone = sample_rows([logits], [Sequence([0], SamplingParams(seed=(1, 2)))]).token_ids
    assert alone == together[2:3] and len(set(together)) == 4


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_p": 0.5, "top_k": 5}])
def test_non_finite_logits_fail_only_their_own_row(fields):
    rows = [build_logits([0.1, 0.9, value, 0.0]) for value in (math.nan, 0.0, math.inf)]
    output = sample_rows(rows, [Sequence([0], SamplingParams(**fields)) for _ in rows])
    assert output.token_ids == [NON_FINITE_LOGITS, 4100, NON_FINITE_LOGITS]


def test_the_repetition_penalty_follows_the_generated_tokens():
    sequence, seen_tokens = Sequence([4700], SamplingParams(temperature=0, repetition_penalty=3)), {}
    for _ in range(4):
        sequence.token_ids.extend(sample_rows([build_logits()], [sequence], seen_tokens).token_ids)
    assert list(sequence.token_ids[1:]) == [4100, 8999, 3, 4100]


def test_the_penalties_of_an_overflowed_sequence_reach_no_other_row():
    failed = Sequence([5], SamplingParams(presence_penalty=2, frequency_penalty=2, repetition_penalty=2))
    failed.token_ids.append(NON_FINITE_LOGITS)
    failed.is_finished = True
    logits, neighbour = build_logits([0.1, 0.2, 0.3, 0.4]), Sequence([5], SamplingParams(temperature=0))
    assert sample_rows([logits] * 3, [failed, neighbour, failed]).token_ids[1] == VOCAB_SIZE - 1
