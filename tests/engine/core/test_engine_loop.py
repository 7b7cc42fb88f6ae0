from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.engine.core.engine_loop import FLUSH_INTERVAL_S, EngineLoop
from submeter.engine.core.model_runner import NON_FINITE_LOGITS
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.core.sequence import Sequence
from tests.support.fake_runner import FakeAdapter, FakeRunner, predict_token

ADAPTERS = [None, FakeAdapter(1), FakeAdapter(2), FakeAdapter(3)]
STOP_TOKEN_IDS = frozenset(range(0, 200, 50))
ARRIVALS = st.lists(
    st.fixed_dictionaries(
        {
            "step": st.integers(0, 30),
            "token_id": st.integers(0, 1),
            "prompt_length": st.integers(1, 250) | st.sampled_from([63, 64, 65, 128]),
            "max_tokens": st.integers(1, 70),
            "cache_salt": st.sampled_from([None, b"a", b"b"]),
            "priority": st.integers(0, 2),
            "adapter": st.sampled_from(ADAPTERS),
            "cancel_step": st.none() | st.integers(0, 40),
        }
    ),
    max_size=10,
)
RUNNER_OPTIONS = st.fixed_dictionaries(
    {
        "overlaps_steps": st.booleans(),
        "block_count": st.integers(5, 12),
        "step_tokens": st.sampled_from([7, 64, 256]),
        "step_sequences": st.sampled_from([1, 3, 100]),
        "adapter_pages": st.sampled_from([3, 4, 100]),
    }
)


def generate_alone(arrival):
    """Returns the tokens and the finish reason that the sequence gets with no batching and no cache."""
    prompt, output = [arrival["token_id"]] * arrival["prompt_length"], []
    while len(output) < arrival["max_tokens"]:
        output.append(predict_token(prompt + output))
        if output[-1] in STOP_TOKEN_IDS:
            return output, "stop"
    return output, "length"


def run_step(engine):
    """Returns the emitted outputs. It does not block when the engine is idle."""
    outputs = []
    engine.submit_sequences([placeholder := Sequence([0])])
    engine.process_commands()
    engine.scheduler.finish_sequence(placeholder)
    engine.run_step(outputs.extend)
    return outputs


@given(ARRIVALS, RUNNER_OPTIONS)
def test_every_sequence_finishes_with_the_tokens_that_it_would_get_alone(arrivals, runner_options):
    step, runner = 0, FakeRunner(**runner_options)
    engine = EngineLoop(runner, clock=lambda: step * FLUSH_INTERVAL_S / 3)
    submitted, token_ids, finish_reasons = {}, defaultdict(list), {}
    for step in range(5000):
        for arrival in (arrival for arrival in arrivals if arrival["step"] == step):
            params = SamplingParams(max_tokens=arrival["max_tokens"], stop_token_ids=STOP_TOKEN_IDS)
            options = {name: arrival[name] for name in ("cache_salt", "priority", "adapter")}
            sequence = Sequence([arrival["token_id"]] * arrival["prompt_length"], params, **options)
            submitted[sequence] = arrival
            engine.submit_sequences([sequence])
        engine.cancel_sequences([sequence for sequence in submitted if submitted[sequence]["cancel_step"] == step])
        call_count = len(runner.calls)
        for output in run_step(engine):
            assert output.sequence not in finish_reasons
            token_ids[output.sequence] += output.token_ids
            if output.finish_reason:
                finish_reasons[output.sequence] = output.finish_reason
        assert len(runner.calls) > call_count or not engine.scheduler.sequences
        if step > 30 and not engine.scheduler.sequences:
            break
    assert not engine.scheduler.sequences and engine.scheduler.block_pool.free_count == runner.limits.block_count
    for sequence, arrival in submitted.items():
        expected_ids, expected_reason = generate_alone(arrival)
        if sequence in finish_reasons or arrival["cancel_step"] is None:
            assert (token_ids[sequence], finish_reasons[sequence]) == (expected_ids, expected_reason)
        else:
            assert token_ids[sequence] == expected_ids[: len(token_ids[sequence])]


@pytest.mark.parametrize(
    ("overlaps_steps", "expected"),
    [(True, "execute sample execute read sample read"), (False, "execute sample read execute sample read")],
)
def test_the_order_of_calls(overlaps_steps, expected):
    engine = EngineLoop(runner := FakeRunner(overlaps_steps=overlaps_steps))
    engine.submit_sequences([Sequence([1], SamplingParams(max_tokens=2))])
    engine.run(lambda outputs: outputs[0].finish_reason and engine.stop())
    assert runner.calls == expected.split()


def test_only_first_last_and_constrained_tokens_are_emitted_before_the_flush_interval():
    now, params = 0, SamplingParams(max_tokens=7)
    engine = EngineLoop(FakeRunner(overlaps_steps=False), clock=lambda: now)
    plain, constrained = Sequence([1], params), Sequence([1], params, wait_for_token_mask=lambda: None)
    engine.submit_sequences([plain, constrained])
    chunk_sizes = defaultdict(list)
    for step in range(7):
        now = FLUSH_INTERVAL_S * (step >= 4)
        for output in run_step(engine):
            chunk_sizes[output.sequence].append(len(output.token_ids))
    assert chunk_sizes == {plain: [1, 1, 3, 2], constrained: [1] * 7}


def test_non_finite_logits_finish_a_sequence_with_an_error():
    engine = EngineLoop(FakeRunner(overlaps_steps=False, predict=lambda _: NON_FINITE_LOGITS))
    engine.submit_sequences([Sequence([1], SamplingParams(max_tokens=5))])
    assert [output.finish_reason for output in run_step(engine)] == ["error"] and not engine.scheduler.sequences


@pytest.mark.parametrize(("priority", "is_preempted"), [(2, True), (1, False)])
def test_a_new_foreground_sequence_preempts_only_a_background_step(priority, is_preempted):
    engine = EngineLoop(runner := FakeRunner())
    engine.submit_sequences([running := Sequence([1] * 10, priority=priority)])
    runner.before_execute = lambda: engine.submit_sequences([Sequence([2])])
    run_step(engine)
    assert running.computed_count == (0 if is_preempted else 10)
