from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.core.scheduler import Scheduler
from submeter.engine.core.sequence import Sequence
from tests.support.fake_runner import FakeAdapter, make_limits


def add_sequence(scheduler, prompt_length, **fields):
    scheduler.add_sequence(sequence := Sequence([0] * prompt_length, SamplingParams(max_tokens=1000), **fields))
    return sequence


def run_step(scheduler):
    scheduler.record_step(batch := scheduler.schedule_step())
    for sequence in batch.sampled_sequences:
        sequence.token_ids.append(0)
    return batch.token_counts


def test_decodes_continue_and_an_urgent_prompt_precedes_a_long_one():
    scheduler = Scheduler(make_limits(step_tokens=100))
    decoding = add_sequence(scheduler, 1, priority=1)
    run_step(scheduler)
    long, urgent = add_sequence(scheduler, 1000, priority=1), add_sequence(scheduler, 30)
    assert run_step(scheduler) == {urgent: 30, decoding: 1, long: 69}


def test_background_work_fills_only_small_steps():
    scheduler = Scheduler(make_limits(step_tokens=100))
    background = add_sequence(scheduler, 1000, priority=2)
    assert scheduler.schedule_step().token_counts == {background: 100}
    foreground = add_sequence(scheduler, 30, priority=1)
    assert run_step(scheduler) == {foreground: 30}
    assert list(run_step(scheduler).items()) == [(foreground, 1), (background, 5)]


def test_a_sequence_waits_for_adapter_pages_and_then_precedes_later_ones():
    scheduler, small, large = Scheduler(make_limits(adapter_pages=4)), FakeAdapter(2), FakeAdapter(3)
    first, waiting, later, plain = (add_sequence(scheduler, 1, adapter=each) for each in (small, large, small, None))
    assert list(run_step(scheduler)) == [first, later, plain]
    scheduler.finish_sequence(first)
    assert list(run_step(scheduler)) == [waiting, plain]


def test_a_sequence_that_is_preempted_with_a_token_in_flight_waits_for_that_token():
    scheduler = Scheduler(make_limits(block_count=2))
    victim = add_sequence(scheduler, BLOCK_SIZE + 1, priority=1)
    scheduler.record_step(scheduler.schedule_step())
    victim.in_flight_count = 1
    urgent = add_sequence(scheduler, 1)
    assert run_step(scheduler) == {urgent: 1}
    scheduler.finish_sequence(urgent)
    assert not run_step(scheduler)
    victim.token_ids.append(0)
    victim.in_flight_count = 0
    assert run_step(scheduler) == {victim: BLOCK_SIZE + 2}


def test_a_prefix_is_reused_only_under_the_same_salt():
    scheduler = Scheduler(make_limits(step_tokens=1000))
    first = add_sequence(scheduler, 2 * BLOCK_SIZE, cache_salt=b"a")
    run_step(scheduler)
    others = [add_sequence(scheduler, 2 * BLOCK_SIZE, cache_salt=salt) for salt in (b"a", b"b", None)]
    run_step(scheduler)
    assert [sequence.cached_prompt_count for sequence in (first, *others)] == [0, BLOCK_SIZE, 0, 0]
