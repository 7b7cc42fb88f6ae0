"""Replays a trace through the autoscaler, which is told only what a gateway would know at the time.

The cluster is one queue, served in order of arrival at a chunk's rate for each ready replica.
"""

import math
import statistics
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from submeter.control.autoscale import Autoscaler, Band, Load
from submeter.control.trace import MAX_DAYS, Arrival
from submeter.core.errors import InvalidRequest
from submeter.core.requests import LIKELY_REPLY_TOKENS

_MAX_RUN_S = (MAX_DAYS + 1) * 86_400


@dataclass(frozen=True)
class Outcome:
    """A wait lasts from a request's arrival until work on it begins. A replica is held from when it is asked for."""

    wait_p50_s: float
    wait_p95_s: float
    wait_p99_s: float
    wait_max_s: float
    mean_chunks: float
    peak_chunks: int
    starts: int
    chunk_hours: float
    starting_chunk_hours: float
    """The part of `chunk_hours` in which replicas were not yet ready."""


def peak_chunks(trace: Sequence[Arrival], chunk_tokens_per_s: float) -> int:
    """What the busiest minute needs."""
    minutes: Counter[float] = Counter()
    for at_s, input_tokens, output_tokens in trace:
        minutes[at_s // 60] += input_tokens + output_tokens
    return max(1, math.ceil(max(minutes.values()) / 60 / chunk_tokens_per_s))


def hold_peak(trace: Sequence[Arrival], band: Band) -> Outcome:
    chunks = peak_chunks(trace, band.chunk_tokens_per_s)
    return replay(trace, replace(band, min_chunks=chunks, max_chunks=chunks), start_s=0)


def replay(trace: Sequence[Arrival], band: Band, start_s: float) -> Outcome:
    """One decision a second, from `min_chunks` ready replicas until the last request is served."""
    work_s = sum(a.input_tokens + a.output_tokens for a in trace) / band.chunk_tokens_per_s / band.max_chunks
    if work_s > _MAX_RUN_S:
        raise InvalidRequest(f"Even at its maximum the cluster needs over {MAX_DAYS} days. Raise it, or the chunk.")
    autoscaler, queue = Autoscaler(band.min_chunks), _Queue(trace)
    ready = peak = band.min_chunks
    starting: deque[float] = deque()
    now = starts = held_s = starting_s = 0
    while len(queue.waits) < len(trace) or queue.open:
        arrived = queue.serve(now, ready * band.chunk_tokens_per_s)
        now, held_s, starting_s = now + 1, held_s + ready + len(starting), starting_s + len(starting)
        wanted = autoscaler.decide(now, band, Load(arrived, queue.backlog, bool(queue.open), ready, len(starting)))
        while ready + len(starting) < wanted:
            starting.append(now + start_s)
            starts += 1
        while starting and ready + len(starting) > wanted:
            starting.pop()
        while starting and starting[0] <= now:
            starting.popleft()
            ready += 1
        ready, peak = min(ready, wanted), max(peak, wanted)
    cuts = statistics.quantiles(queue.waits, n=100, method="inclusive") if len(trace) > 1 else queue.waits * 99
    hours = held_s / 3600, starting_s / 3600
    return Outcome(cuts[49], cuts[94], cuts[98], max(queue.waits), held_s / now, peak, starts, *hours)


class _Queue:
    def __init__(self, trace: Sequence[Arrival]) -> None:
        self.open: deque[Arrival] = deque()
        self.waits: list[float] = []
        self._coming = deque(trace)
        self._expected_tokens = 0
        self._served: float | None = None
        """Of the first open request, once it has begun."""

    @property
    def backlog(self) -> float:
        """By the gateway's estimates, since it cannot know how long a reply will be."""
        return (
            self._expected_tokens - min(self._served, _expected(self.open[0]))
            if self._served
            else self._expected_tokens
        )

    def serve(self, now: float, tokens_per_s: float) -> int:
        """Runs for one second. Returns the tokens expected of what arrived, and the corrections for what ended."""
        end, arrived = now + 1, 0
        while self._coming and self._coming[0].at_s < end:
            self.open.append(self._coming.popleft())
            arrived += _expected(self.open[-1])
        self._expected_tokens += arrived
        while self.open and tokens_per_s:
            first = self.open[0]
            now, tokens = max(now, first.at_s), first.input_tokens + first.output_tokens
            if self._served is None:
                self.waits.append(now - first.at_s)
                self._served = 0
            ends = now + (tokens - self._served) / tokens_per_s
            if ends > end:
                self._served += (end - now) * tokens_per_s
                break
            now, self._served = ends, None
            self._expected_tokens -= _expected(self.open.popleft())
            arrived += tokens - _expected(first)
        return arrived


def _expected(arrival: Arrival) -> int:
    return arrival.input_tokens + LIKELY_REPLY_TOKENS
