"""How many chunks a cluster should hold. It does no I/O and is given the time, so a trace can be replayed through it.

Two figures bound the size. The cluster grows to what it needs now, and shrinks to what is worth keeping. Between the
two it stays as it is, so noise starts and stops nothing.
"""

import math
from collections import deque
from dataclasses import dataclass

SCALE_DOWN_S = 300.0
WINDOW_S = 15.0
"""The token rate is a mean over about this long, and a backlog is to be cleared in this long."""
PATIENCE_S = 2.0
"""A backlog of this many seconds' work is the ordinary queue of a busy replica."""
HEADROOM = 1.15
"""Spare capacity is kept, but never started."""
_SLOTS = 60


@dataclass(frozen=True, slots=True)
class Band:
    chunk_tokens_per_s: float
    min_chunks: int
    max_chunks: int
    scale_down_s: float = SCALE_DOWN_S
    """How long a burst is remembered, and how long a silence lasts before the cluster is back at its minimum."""


@dataclass(frozen=True, slots=True)
class Load:
    """What the gateway knows. Tokens are input plus output."""

    arrived_tokens: float
    """Since the last decision, rejected requests included. Corrections of earlier estimates can make it negative."""
    backlog_tokens: float
    """Queued or in flight, and not yet served."""
    in_flight: bool
    ready: int
    starting: int


@dataclass(slots=True)
class _Slot:
    """A sixtieth of `scale_down_s`. Rates are in chunks."""

    began: float
    peak_rate: float = 0
    tokens: float = 0
    rate_x_tokens: float = 0


class Autoscaler:
    """One cluster's recent past. The band is given at each decision, so an edit to it loses no history."""

    def __init__(self, chunks: int = 0) -> None:
        """After a restart, `chunks` is the earlier size. It is kept for `scale_down_s`, as the past is unknown."""
        self._chunks = self._inherited = chunks
        self._last_now: float | None = None
        self._age_s = self._quiet_s = 0.0
        self._tokens_per_s = 0.0
        self._slots: deque[_Slot] = deque(maxlen=_SLOTS + 1)
        self._starts = _StartTimer()

    def decide(self, now: float, band: Band, load: Load) -> int:
        elapsed_s = 0 if self._last_now is None else max(0, now - self._last_now)  # A clock can be set back.
        self._last_now = now
        self._age_s += elapsed_s
        active = load.in_flight or load.arrived_tokens > 0 or load.backlog_tokens > 0
        self._quiet_s = 0 if active else self._quiet_s + elapsed_s
        window_s = min(WINDOW_S, band.scale_down_s / 4)
        self._record(elapsed_s, window_s, band, load)

        # Where replicas are slow to start, asking for more clears a backlog little sooner, and stopping one risks more.
        start_s = min(self._starts.seconds(self._age_s, load), band.scale_down_s)
        clear_s, recently = max(window_s, start_s / 2), self._slots[-1].began - max(window_s, start_s)
        backlog_s = load.backlog_tokens / band.chunk_tokens_per_s
        overdue_s = max(0, backlog_s - PATIENCE_S * (load.ready + load.starting))
        needed = max(1, self._tokens_per_s / band.chunk_tokens_per_s + overdue_s / clear_s)
        worth_keeping = max(
            HEADROOM * max(slot.peak_rate for slot in self._slots if slot.began >= recently),
            HEADROOM * self._burst_rate(band),
            backlog_s / PATIENCE_S,
            self._inherited if self._age_s < band.scale_down_s else 0,
        )
        chunks = math.ceil(max(needed, min(self._chunks, worth_keeping)))
        if not active and (self._quiet_s >= band.scale_down_s or not self._chunks):
            chunks, self._tokens_per_s = 0, 0
        self._chunks = min(max(chunks, band.min_chunks), band.max_chunks)
        return self._chunks

    def _record(self, elapsed_s: float, window_s: float, band: Band, load: Load) -> None:
        """An exponential mean, with the tokens spread over the time since the last decision, whatever its length."""
        share = -math.expm1(-elapsed_s / window_s)
        added = load.arrived_tokens * (share / elapsed_s if share else 1 / window_s)
        self._tokens_per_s = max(0, self._tokens_per_s * (1 - share) + added)
        while self._slots and self._slots[0].began <= self._age_s - band.scale_down_s:
            self._slots.popleft()
        if not self._slots or self._age_s - self._slots[-1].began >= band.scale_down_s / _SLOTS:
            self._slots.append(_Slot(self._age_s))
        slot, rate, tokens = self._slots[-1], self._tokens_per_s / band.chunk_tokens_per_s, max(0, load.arrived_tokens)
        slot.peak_rate = max(slot.peak_rate, rate)
        slot.tokens += tokens
        slot.rate_x_tokens += rate * tokens

    def _burst_rate(self, band: Band) -> float:
        """The rate at which the average recent token arrived, if that is above the mean over time.

        Gaps carry no tokens, so this is the rate within bursts. Keeping it has capacity there when the next one comes.
        """
        tokens = sum(slot.tokens for slot in self._slots)
        if not tokens:
            return 0
        within = sum(slot.rate_x_tokens for slot in self._slots) / tokens
        mean = tokens / band.chunk_tokens_per_s / band.scale_down_s
        return within if within > HEADROOM * mean else 0


class _StartTimer:
    """How long a replica takes to start: as long as the last one timed, or as the present one has taken so far."""

    def __init__(self) -> None:
        self._ready = self._starting = 0
        self._began: float | None = None
        self._seconds = 0.0

    def seconds(self, now: float, load: Load) -> float:
        if self._began is not None and load.ready > self._ready:
            self._seconds, self._began = now - self._began, None
        if not (load.starting and self._starting):
            self._began = now if load.starting else None
        self._ready, self._starting = load.ready, load.starting
        return self._seconds if self._began is None else max(self._seconds, now - self._began)
