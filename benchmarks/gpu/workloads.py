"""The request shapes, and a streaming HTTP client that times them."""

import asyncio
import itertools
import json
import random
import statistics
import time
from typing import NamedTuple

import aiohttp


class Workload(NamedTuple):
    concurrency: int
    input_tokens: int
    output_tokens: int

    def __str__(self):
        return f"{self.concurrency} x {self.input_tokens}/{self.output_tokens}"

    def draw_prompts(self):
        """No two begin alike, so a prefix cache is of no use."""
        return [random.choices(range(1, 30_000), k=self.input_tokens) for _ in range(self.concurrency)]

    def compute_rate(self, seconds):
        """Output tokens per second for one stream. Otherwise input plus output."""
        if self.concurrency == 1:
            return self.output_tokens / seconds
        return self.concurrency * (self.input_tokens + self.output_tokens) / seconds


WORKLOADS = [Workload(1, 128, 256), Workload(128, 128, 128), Workload(64, 2048, 256)]


async def measure_rate(url, key, workload, field_sets=({},), round_count=3):
    """The median over rounds, after one to warm up. The requests of a round start together, and cycle `field_sets`."""

    async def send_request(body):
        async with session.post(f"{url}/v1/completions", data=body) as response:
            content = await response.read()
        assert response.status == 200, content[:500]
        return json.loads(content.rsplit(b"data: ", 2)[1])["usage"]["completion_tokens"]

    async def time_round(output_tokens):
        common = {"model": "model", "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
        common |= {"stream": True, "stream_options": {"include_usage": True}}
        prompts = zip(workload.draw_prompts(), itertools.cycle(field_sets))
        bodies = [json.dumps(common | fields | {"prompt": prompt}) for prompt, fields in prompts]
        start = time.perf_counter()
        counts = await asyncio.gather(*map(send_request, bodies))
        assert set(counts) == {output_tokens}, counts
        return time.perf_counter() - start

    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        await time_round(4)
        seconds = [await time_round(workload.output_tokens) for _ in range(round_count)]
    return workload.compute_rate(statistics.median(seconds))
