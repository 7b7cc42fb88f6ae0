import itertools
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.control.autoscale import Autoscaler, Band, Load

CHUNK = 1000


class Cluster:
    """Its replicas are ready as soon as they are wanted."""

    def __init__(self, least=0, most=20, scale_down_s=300, chunks=0):
        self.band, self.autoscaler = Band(CHUNK, least, most, scale_down_s), Autoscaler(chunks)
        self.now, self.chunks = 0, chunks

    def run(self, seconds, demand=0, backlog=0, in_flight=False, ticks=(1,)):
        """`demand` is in chunks. Returns the size after each tick."""
        sizes, end, ticks = [], self.now + seconds, itertools.cycle(ticks)
        while self.now < end:
            self.now += (tick := next(ticks))
            load = Load(demand * CHUNK * tick, backlog, in_flight, self.chunks, 0)
            self.chunks = self.autoscaler.decide(self.now, self.band, load)
            sizes.append(self.chunks)
        return sizes


@pytest.mark.parametrize("scale_down_s", [4, 300, 3600])
def test_it_wakes_grows_shrinks_and_sleeps(scale_down_s):
    cluster = Cluster(scale_down_s=scale_down_s)
    sizes = [size for demand in (0, 0.3, 1.5, 0.3, 0) for size in cluster.run(2 * scale_down_s, demand)]
    assert [size for size, _ in itertools.groupby(sizes)] == [0, 1, 2, 1, 0]


def test_one_token_wakes_it_and_it_sleeps_after_the_idle_time():
    cluster = Cluster()
    assert cluster.run(1, 1 / CHUNK) == [1]
    assert cluster.run(300) == [1] * 299 + [0]


def test_a_long_request_keeps_it_awake():
    assert set(Cluster().run(1000, in_flight=True)) == {1}


@pytest.mark.parametrize("ticks", [(1,), (0.1,), (7,), (0, 0.01, 3, 0.5, 40)])
def test_the_spacing_of_ticks_does_not_change_the_size(ticks):
    assert Cluster().run(600, 4.5, ticks=ticks)[-1] == 5


def test_a_backlog_adds_chunks_and_an_ordinary_queue_does_not():
    assert Cluster().run(600, 1.5, backlog=CHUNK)[-1] == 2
    assert Cluster().run(600, 1.5, backlog=60 * CHUNK)[-1] >= 5


@pytest.mark.parametrize("least", [0, 2])
def test_a_burst_with_rejections_and_then_silence_ends_at_the_minimum(least):
    cluster = Cluster(least, 5)
    assert cluster.run(20, 10_000, backlog=10**7)[-1] == 5
    assert cluster.run(300)[-1] == least
    assert cluster.run(1, 0.1) == [max(1, least)]


def test_capacity_outlasts_the_gaps_between_bursts():
    cluster = Cluster()
    cluster.run(60, 10)
    assert min(cluster.run(120)) >= 9


def test_a_correction_does_not_wake_it_or_hide_later_demand():
    cluster = Cluster()
    assert cluster.run(1, -10_000) == [0]
    assert cluster.run(60, 2.5)[-1] == 3


@pytest.mark.parametrize(("demand", "later"), [(0, 0), (0.5, 1)])
def test_after_a_restart_the_earlier_size_is_kept_for_a_while(demand, later):
    sizes = Cluster(chunks=6).run(301, demand)
    assert set(sizes[:299]) == {6} and sizes[-1] == later


def test_a_slow_start_does_not_run_it_to_the_maximum():
    autoscaler, wanted = Autoscaler(), 0
    for now in range(300):
        wanted = autoscaler.decide(now, Band(CHUNK, 0, 100), Load(CHUNK, now * CHUNK, True, 0, wanted))
    assert wanted <= 4


def test_its_state_is_bounded():
    cluster = Cluster()
    cluster.run(3000, 2, ticks=(0.25,))
    assert len(pickle.dumps(cluster.autoscaler)) < 10_000


loads = st.builds(
    Load, st.integers(-(10**9), 10**9), st.integers(0, 10**9), st.booleans(), st.integers(0, 9), st.integers(0, 9)
)


@given(st.lists(st.tuples(st.floats(0, 1e6), loads)), st.integers(0, 3), st.integers(3, 9), st.integers(0, 20))
def test_any_history_stays_in_the_band_and_ends_at_the_minimum(history, least, most, chunks):
    autoscaler, band = Autoscaler(chunks), Band(CHUNK, least, most)
    for now, load in history:  # The times are in no order: a clock can jump either way.
        assert max(least, load.in_flight) <= autoscaler.decide(now, band, load) <= most
    assert [autoscaler.decide(now, band, Load(0, 0, False, 0, 0)) for now in (0, 300)][-1] == least
