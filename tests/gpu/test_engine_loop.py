"""Overlapped steps through the real scheduler, where each step's input token is still on the device."""

import pytest
import torch

from submeter.engine.core.engine_loop import EngineLoop
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.core.sequence import Sequence
from submeter.engine.gpu.first_token import FirstTokenLogits
from tests.gpu.support import (
    ARITHMETICS,
    HAS_GPU,
    build_loader,
    build_runner,
    draw_token_ids,
    ignore_interpreter_warnings,
)
from tests.support.models import tiny_model

pytestmark = ignore_interpreter_warnings


def generate_logprobs(runner, sequences):
    loop, logprobs = EngineLoop(runner), {sequence: [] for sequence in sequences}

    def record_outputs(outputs):
        for output in outputs:
            logprobs[output.sequence] += [entry.logprob for entry in output.logprobs]

    loop.submit_sequences(sequences)
    loop.process_commands()
    while loop.scheduler.sequences:
        loop.run_step(record_outputs)
    return logprobs


def compute_expected_logprobs(model, sequence):
    token_ids = torch.tensor(sequence.token_ids).long()
    logprobs = model(token_ids[None]).logits[0].log_softmax(-1)
    return logprobs[:-1].gather(1, token_ids[1:, None])[sequence.prompt_length - 1 :, 0].tolist()


def test_generation_with_prefix_reuse_scores_as_transformers_does(tmp_path):
    model = tiny_model(tmp_path, num_hidden_layers=1)
    # On a GPU there are more sequences than the cache holds, so some are preempted.
    runner = build_runner(tmp_path, ARITHMETICS["int8"], step_sequences=16 if HAS_GPU else 4)
    lengths = range(2, 120, 3) if HAS_GPU else (2, 4, 3)
    sequences = [
        Sequence(
            [*draw_token_ids(64), *draw_token_ids(index + 1, seed=index + 1)],
            SamplingParams(max_tokens=length, seed=(index, 0), top_logprobs=0),
            cache_salt=b"",
        )
        for index, length in enumerate(lengths)
    ]
    logprobs = generate_logprobs(runner, sequences)
    assert [sequence.output_count for sequence in sequences] == list(lengths)
    assert [sequence.cached_prompt_count for sequence in sequences[:3]] == [0, 64, 64]
    for sequence in sequences:
        assert logprobs[sequence] == pytest.approx(compute_expected_logprobs(model, sequence), abs=0.2)


def test_a_one_token_prompt_can_get_exact_logits(tmp_path):
    model = tiny_model(tmp_path, num_hidden_layers=1)
    runner = build_runner(tmp_path, ARITHMETICS["int8"])
    runner.first_token_logits = FirstTokenLogits(build_loader(tmp_path).checkpoint)
    params = SamplingParams(max_tokens=2, seed=(0, 0), top_logprobs=0)
    runner.prepare_one_token_prompts(sequences := [Sequence([token_id], params) for token_id in (9, 70, 9)])
    for sequence, (first, second) in generate_logprobs(runner, sequences).items():
        expected = compute_expected_logprobs(model, sequence)
        assert first == pytest.approx(expected[0], abs=1e-4) and second == pytest.approx(expected[1], abs=0.2)
