"""Runs a workload at rising concurrency, and draws conclusions."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from submeter.loadtest.client import Client, Timing
from submeter.loadtest.workloads import Send

LADDER = (1, 2, 4, 8, 16, 32, 64, 128, 256)
NEAR_BEST = 0.9


@dataclass(frozen=True)
class Level:
    """One concurrency. Rates are over the time from the first request to the last reply."""

    concurrency: int
    replicas: int
    requests: int
    mean_input_tokens: float
    mean_output_tokens: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    first_token_p50_s: float | None
    first_token_p95_s: float | None
    per_token_p50_s: float | None
    per_token_p95_s: float | None
    latency_p50_s: float | None
    latency_p95_s: float | None

    @classmethod
    def of(cls, timings: Sequence[Timing], concurrency: int, replicas: int = 1) -> Self:
        count, seconds = len(timings), max(t.ended for t in timings) - min(t.began for t in timings)
        inputs, outputs = sum(t.usage.prompt_tokens for t in timings), sum(t.usage.completion_tokens for t in timings)
        return cls(
            *(concurrency, replicas, count, inputs / count, outputs / count),
            *(inputs / seconds, outputs / seconds, (inputs + outputs) / seconds),
            *_p50_p95([t.first_token_s for t in timings]),
            *_p50_p95([t.per_token_s for t in timings if t.per_token_s]),
            *_p50_p95([t.latency_s for t in timings]),
        )

    @property
    def replica_tokens_per_s(self) -> float:
        return self.total_tokens_per_s / self.replicas

    @property
    def chunk_tokens_per_s(self) -> int:
        return max(1, int(self.replica_tokens_per_s))


def _p50_p95(values: list[float]) -> tuple[float | None, float | None]:
    return (float(np.median(values)), float(np.percentile(values, 95))) if values else (None, None)


async def run(send: Send, concurrency: int, requests: int, seconds: float = 0) -> list[Timing]:
    """Keeps `concurrency` requests open until `requests` are sent and `seconds` have passed. An error ends them all."""
    timings, sent, deadline = [], 0, time.perf_counter() + seconds

    async def caller() -> None:
        nonlocal sent
        while sent < requests or time.perf_counter() < deadline:
            sent += 1
            timings.append(await send())

    try:
        async with asyncio.TaskGroup() as callers:
            for _ in range(concurrency):
                callers.create_task(caller())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return timings


async def sweep(
    client: Client, send: Send, concurrencies: Sequence[int], seconds: float, replicas: int | None = None
) -> AsyncIterator[Level]:
    """With no `concurrencies`, it doubles until two doublings have gained little."""
    rates: list[float] = []
    for concurrency in sorted(set(concurrencies)) or LADDER:
        before = replicas or await client.ready_replicas() or 1
        timings = await run(send, concurrency, 2 * concurrency, seconds)
        level = Level.of(timings, concurrency, max(before, replicas or await client.ready_replicas() or 1))
        yield level
        rates.append(level.total_tokens_per_s)
        if not concurrencies and max(rates[:-2], default=0) >= NEAR_BEST * max(rates):
            return


def balanced(levels: Sequence[Level]) -> Level:
    """The lowest concurrency that comes near the best throughput. Past it, more at once mostly adds latency."""
    best = max(level.replica_tokens_per_s for level in levels)
    near = (level for level in levels if level.replica_tokens_per_s >= NEAR_BEST * best)
    return min(near, key=lambda level: level.concurrency)


def band(chunk_tokens_per_s: int, base_tokens_per_s: float, peak_tokens_per_s: float) -> dict[str, int]:
    """A cluster's `throughput`: the fewest whole chunks that cover each load."""
    low, high = (math.ceil(load / chunk_tokens_per_s) for load in (base_tokens_per_s, peak_tokens_per_s))
    return {"min": low * chunk_tokens_per_s, "max": max(1, low, high) * chunk_tokens_per_s}
