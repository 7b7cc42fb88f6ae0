"""What is counted for Prometheus. Counts are plain sums, so that they cost little and several workers' can be added."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from submeter.core.usage import Entry
from submeter.gateway.call import Call
from submeter.settings import Settings

_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
SUM = "sum"
BOUNDS = [*(str(float(bound)) for bound in _BUCKETS_S), "+Inf"]
_SILENT_S = 10
"""A worker that has written nothing for this long is taken to have no requests."""

type Values = dict[tuple[str, ...], float]
"""By a metric's name, a tenant's id or nothing, and the metric's labels. A histogram adds a bound, or `SUM`."""


class _Snapshot(msgspec.Struct):
    at: float = 0
    counts: Values = {}
    levels: Values = {}


class Metrics:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._clock, self._process, self._cpu_s = clock, psutil.Process(), 0.0
        self.shared = settings.workers > 1
        self._files = [settings.data_dir / "metrics" / str(number) for number in range(settings.workers)]
        self._own = settings.data_dir / "metrics" / str(settings.worker)
        # A worker goes on from the counts of the one that it replaces, or else their sum would fall.
        self._counts: Values = defaultdict(float, _read(self._own).counts if self.shared else {})

    def count(self, call: Call, entry: Entry) -> None:
        counts, tenant, model = self._counts, entry.tenant_id, entry.model
        counts["requests", tenant, model, entry.outcome] += 1
        if entry.cache:
            counts["cache_lookups", tenant, model, entry.cache] += 1
        if entry.cache == "hit":
            counts["tokens", tenant, model, "saved"] += entry.prompt_tokens + entry.completion_tokens
        else:
            counts["tokens", tenant, model, "prompt"] += entry.prompt_tokens
            counts["tokens", tenant, model, "completion"] += entry.completion_tokens
        if not call.background:
            self._observe(call.elapsed_s, "request_seconds", "", model, entry.outcome)
            if call.first_token_s is not None and entry.cache != "hit":
                self._observe(call.first_token_s, "first_token_seconds", "", model)

    def count_error(self, tenant_id: str, status: int, code: str) -> None:
        self._counts["errors", tenant_id, str(status), code] += 1

    def publish(self, levels: Values) -> _Snapshot:
        """`levels` are this process's own, such as its queues."""
        spent, self._cpu_s = self._cpu_s, time.process_time()
        self._counts["cpu_seconds", ""] += self._cpu_s - spent
        own: Values = {("memory_bytes", ""): self._process.memory_info().rss, ("workers", ""): 1}
        snapshot = _Snapshot(self._clock(), self._counts, levels | own)
        if self.shared:
            self._own.parent.mkdir(exist_ok=True)
            (draft := self._own.with_suffix(".new")).write_bytes(msgspec.msgpack.encode(snapshot))
            draft.replace(self._own)
        return snapshot

    def gather(self, levels: Values) -> Values:
        """Of every worker. Only what is in their files counts, so no scrape shows less than an earlier one."""
        own = self.publish(levels)
        total: Values = defaultdict(float)
        for snapshot in map(_read, self._files) if self.shared else [own]:
            for key, value in (snapshot.counts | (snapshot.levels if own.at - snapshot.at < _SILENT_S else {})).items():
                total[key] += value
        return total

    def _observe(self, seconds: float, *key: str) -> None:
        self._counts[*key, BOUNDS[bisect_left(_BUCKETS_S, seconds)]] += 1
        self._counts[*key, SUM] += seconds


def _read(path: Path) -> _Snapshot:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_Snapshot)
    except FileNotFoundError, msgspec.DecodeError:  # A power cut can leave it empty.
        return _Snapshot()
