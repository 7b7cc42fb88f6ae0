import numpy as np
import pytest

from submeter.engine.core.model_runner import NON_FINITE_LOGITS
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.sampler import Sampler

TOKEN_IDS = [3, 300, 700, 999]


def make_logits():
    logits = np.full(1000, -np.inf, np.float32)
    logits[TOKEN_IDS] = np.log([0.1, 0.4, 0.3, 0.2])
    return logits


def make_sampler(prompt_token_ids=(0,), **fields):
    return Sampler(Sequence(prompt_token_ids, SamplingParams(**fields)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [1, 4, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 9, 4]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 3, 2]),
        ({"top_p": 0.6}, [0, 4, 3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"min_p": 0.3}, [0, 4, 3, 2]),
        ({"logit_bias": {300: -100, 3: np.log(2)}}, [2, 0, 3, 2]),
    ],
)
def test_tokens_follow_the_expected_distribution(fields, expected):
    sampler = make_sampler(seed=(1, 0), **fields)
    counts = np.bincount([sampler.sample_token(make_logits())[0] for _ in range(3000)], minlength=1000)[TOKEN_IDS]
    np.testing.assert_allclose(counts / 3000, np.divide(expected, sum(expected)), atol=0.03)
    assert list(counts > 0) == [weight > 0 for weight in expected]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"presence_penalty": 0.5}, [300, 700, 300, 300]),
        ({"frequency_penalty": 0.5}, [300, 700, 300, 999]),
        ({"repetition_penalty": 1.5}, [300, 300, 300, 300]),
        ({"repetition_penalty": 2}, [300, 999, 300, 300]),
    ],
)
def test_penalties(fields, expected):
    sampler = make_sampler([700], temperature=0, **fields)
    assert [sampler.sample_token(make_logits())[0] for _ in expected] == expected


def test_logprobs_are_computed_before_the_token_mask():
    token_mask = (1 << 3 | 1 << 999).to_bytes(128, "little")
    token_id, logprobs = make_sampler(temperature=0, top_logprobs=2).sample_token(make_logits(), token_mask)
    assert (token_id, logprobs.logprob) == (999, pytest.approx(np.log(0.2)))
    assert logprobs.top_logprobs == [(300, pytest.approx(np.log(0.4))), (700, pytest.approx(np.log(0.3)))]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_logits_are_reported(value):
    logits = make_logits()
    logits[5] = value
    assert make_sampler(top_logprobs=0).sample_token(logits) == (NON_FINITE_LOGITS, None)
