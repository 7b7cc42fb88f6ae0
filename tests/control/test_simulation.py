import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.control.autoscale import Band
from submeter.control.simulation import hold_peak, replay
from submeter.control.trace import Arrival, read_trace
from submeter.core.errors import InvalidRequest
from tests.support.site import submeter

HEADER = "timestamp|input_tokens|output_tokens"


def read(header, *lines):
    return read_trace(dict(zip(header.split("|"), line.split("|"), strict=False)) for line in lines)


@pytest.mark.parametrize(
    "table",
    [
        ["TIMESTAMP|ContextTokens|GeneratedTokens", "2030-06-15 12:00:01.5000000|7|0", "2030-06-15 12:00:00|1200|5"],
        [" Time (s)|Prompt Tokens|completion-tokens|prompt", "10|1,200|5.0|Hi", " | | | ", "11,5| 7 |0|Ho"],
        ["created_at|input|output", "2030-06-15T12:00:00Z|1 200|5", "2030-06-15T14:00:01.5+02:00|7|0"],
        ["timestamp_ms|input_length|output_length", "0|1.2E+03|5", "1500|7|0"],
        [HEADER, "1907755200000|1200|5", "1907755201500|7|0"],
    ],
)
def test_a_trace_is_read_however_it_is_spelled(table):
    assert read(*table) == [(0, 1200, 5), (1.5, 7, 0)]


@pytest.mark.parametrize(
    ("table", "says"),
    [
        ([HEADER], "no tokens"),
        (["time|input", "0|1"], "no output_tokens column"),
        (["date|time|input|output", "2030-06-15|12:00|1|1"], "Both 'date' and 'time'"),
        ([HEADER, "0|1|1", "1|-5|1"], "Row 2 .* input_tokens is '-5'"),
        ([HEADER, "0|1.000|1"], "whole number"),
        ([HEADER, "0|1|"], "output_tokens is ''"),
        ([HEADER, "01/02/2030 12:00|1|1"], "01/02/2030"),
        ([HEADER, "nan|1|1"], "'nan'"),
        ([HEADER, "1,500|1|1"], "'1,500'"),
        ([HEADER, "2030-06-15T12:00|1|1", "2030-06-15T12:00Z|1|1"], "mixes"),
        ([HEADER, "47649.5|1|1", "47649.6|1|1"], "spreadsheet"),
        ([HEADER, "0|1|1", "1907755200|1|1"], "at most 31"),
    ],
)
def test_a_faulty_or_ambiguous_trace_names_the_cause(table, says):
    with pytest.raises(InvalidRequest, match=says):
        read(*table)


def test_a_fixed_cluster_gives_the_waits_worked_out_by_hand():
    outcome = replay([Arrival(0, 200, 50), Arrival(0.5, 50, 50), Arrival(9, 40, 10)], Band(100, 1, 1), 15)
    assert (outcome.wait_p50_s, outcome.wait_max_s, outcome.chunk_hours * 3600) == pytest.approx((0, 2, 10))


def test_the_first_request_waits_for_the_wake_up_and_the_start_is_paid_for():
    outcome = replay([Arrival(0, 400, 100)], Band(1000, 0, 5), 15)
    assert (outcome.wait_max_s, outcome.starts) == (16, 1)
    assert (outcome.chunk_hours * 3600, outcome.starting_chunk_hours * 3600) == pytest.approx((16, 15))


def test_the_policy_cannot_see_a_replys_length_ahead():
    long_prompt, long_reply = (replay([Arrival(0, *size)], Band(1000, 1, 9), 1) for size in [(10**5, 0), (0, 10**5)])
    assert long_prompt.peak_chunks == 9 and long_reply.mean_chunks == 1


def test_a_ramp_is_served_promptly_for_less_than_its_peak():
    draw, band = random.Random(0), Band(1000, 1, 100)
    trace = sorted(Arrival(draw.triangular(0, 3600), draw.randrange(2000), draw.randrange(400)) for _ in range(20_000))
    outcome = replay(trace, band, 15)
    assert outcome.wait_p95_s < 3 and outcome.chunk_hours < 0.7 * hold_peak(trace, band).chunk_hours


@given(st.lists(st.builds(Arrival, st.floats(0, 60), st.integers(0, 5000), st.integers(0, 500)), min_size=1))
def test_no_work_is_done_for_free(trace):
    outcome = replay(sorted(trace), Band(1000, 0, 4), 3)
    ready_s = (outcome.chunk_hours - outcome.starting_chunk_hours) * 3600
    assert ready_s * 1000 + 1e-6 >= sum(a.input_tokens + a.output_tokens for a in trace)
    assert outcome.wait_p50_s >= 0 and outcome.peak_chunks <= 4


async def test_the_command_prices_both_policies(tmp_path):
    (file := tmp_path / "t.csv").write_text("time,input,output\r\n3599,40,10\r\n0,11000,1000\r\n", "utf-8-sig")
    command = ["simulate", file, "--chunk", 100, "--max", 100, "--price-per-hour", 3]
    result = json.loads((await submeter(*command, "--json"))[1])
    assert (result["autoscaled"]["cost"], result["peak_held"]["cost"], result["cost_ratio"]) == (3, 6, 0.5)
    assert "50.0% of holding the peak" in (await submeter(*command))[1]
    assert "whole chunks of 100. Try 200" in (await submeter(*command, "--min", 150))[1]
    assert "Give a number" in (await submeter(*command, "--start-s", "nan"))[1]
