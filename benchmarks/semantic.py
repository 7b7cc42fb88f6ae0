"""What a semantic look-up costs as a scope grows, and what it costs the exact hits that are served meanwhile."""

import argparse
import asyncio
import contextlib
import itertools
import json
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks import servers, wrk
from benchmarks.cache import word
from submeter.app import SWEEP_S

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LOOK_UPS = 500
PAUSE_S = 0.002


@contextlib.contextmanager
def serving(folder, upstream, verify):
    """A new process on the same data, so nothing of the cache is in memory."""
    cache = {"mode": "semantic", "embedding_endpoint": "embed", "verify": verify, "ttl_s": 86_400}
    config = {
        "models": [
            {"name": "model", **servers.remote(upstream)},
            {"name": "embed", "source": MINILM, "kind": "embedding"},
        ],
        "clusters": [{"name": name, "model": name} for name in ("model", "embed")],
        "endpoints": [{"name": "embed", "cluster": "embed"}, {"name": "model", "cluster": "model", "cache": cache}],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "submeter", "serve", "--port", "{port}", "--data-dir", folder]
    command, key = [*command, "--config", folder / "config.yaml"], secrets.token_hex(16)
    with servers.launch("Submeter", command, "/ready", {"SUBMETER_ADMIN_KEY": key}, key=key) as server:
        server.call("/v1/embeddings", {"model": "embed", "input": "Ready?"})
        yield server


@contextlib.asynccontextmanager
async def asking(server):
    """A function that says whether a question was a hit, and how many milliseconds it took."""

    async def ask(text):
        began, body = time.perf_counter(), wrk.CHAT | {"messages": [{"role": "user", "content": text}]}
        async with http.post(f"{server.url}/v1/chat/completions", json=body) as response:
            await response.read()
        return response.headers["x-cache"] == "HIT", 1000 * (time.perf_counter() - began)

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {server.key}"}, raise_for_status=True) as http:
        yield ask


def question(number):
    return f"What is the history of {word(number).title()}?"


async def fill(server, size):
    async def client():
        for number in numbers:
            await ask(question(number))

    numbers = iter(range(size))
    async with asking(server) as ask:
        await asyncio.gather(*(client() for _ in range(32)))


async def beside_exact_hits(ask, label, work):
    task, waits = asyncio.ensure_future(work), []
    while not task.done():
        waits.append((await ask(question(0)))[1])
        await asyncio.sleep(PAUSE_S)
    waits.sort()
    spread = f"p50 {waits[len(waits) // 2]:.2f}, p99 {waits[int(0.99 * len(waits))]:.2f}, max {waits[-1]:.2f} ms"
    print(f"  {len(waits):,} exact hits beside {label}: {spread}", flush=True)
    return task.result()


async def measure(server, size, sweep):
    async def look_ups(numbers):
        asked = [await ask(f"Please, what's the history of {word(number).title()}?") for number in numbers]
        hits = [ms for hit, ms in asked if hit]
        return f"{len(hits)} of {len(asked)} hit, in {statistics.median(hits):.2f} ms"

    async with asking(server) as ask:
        await ask(question(0))
        await beside_exact_hits(ask, "nothing", asyncio.sleep(2))
        print("    " + await beside_exact_hits(ask, "the first look-up", look_ups([0])))
        spread = range(0, size, max(size // LOOK_UPS, 1))
        print("  Look-ups alone: " + await look_ups(spread))
        print("    " + await beside_exact_hits(ask, "look-ups", look_ups(spread)))
        if sweep:
            await beside_exact_hits(ask, "a sweep", asyncio.sleep(SWEEP_S))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[1000, 100_000])
    sizes = parser.parse_args().entries
    with tempfile.TemporaryDirectory() as scratch, servers.instant_upstream(None) as upstream:
        for size in sizes:
            with serving(Path(scratch, str(size)), upstream, verify=True) as server:
                asyncio.run(fill(server, size))
        for size, verify in itertools.product(sizes, (True, False)):
            print(f"{size:,} entries, verify {verify}", flush=True)
            with serving(Path(scratch, str(size)), upstream, verify) as server:
                asyncio.run(measure(server, size, sweep=verify and size == max(sizes)))


if __name__ == "__main__":
    main()
