"""Load takes real replicas from zero to two and back, and the bill is set beside the sizes that polling saw."""

import argparse
import asyncio
import random
import time
from collections import Counter
from itertools import groupby, pairwise

from benchmarks import servers
from submeter.loadtest import workloads
from submeter.loadtest.client import Client, Target

CHUNK = 500
OUTPUT_TOKENS = 16
PHASES = ((100, 15), (750, 20), (100, 35))
"""Tokens per second, and for how many seconds."""
SCALE_DOWN_S = 15
POLL_S = 0.02


async def load(server):
    """A request each second, whether or not the earlier ones have ended. Returns what each gave or raised."""
    draw, sent = random.Random(0), []
    async with Client.open(Target(f"{server.url}/v1", "own", server.key)) as own:
        for tokens, seconds in PHASES:
            send = workloads.token_ids(own, tokens - OUTPUT_TOKENS, OUTPUT_TOKENS, draw)
            for _ in range(seconds):
                sent.append(asyncio.ensure_future(send()))
                await asyncio.sleep(1)
        return await asyncio.gather(*sent, return_exceptions=True)


async def measure(server):
    def read(path):
        return asyncio.to_thread(server.call, f"/admin/{path}", key=server.tenant_keys["operator"])

    async def size():
        cluster = await read("clusters/own")
        return time.monotonic(), cluster["ready_replicas"] + cluster["draining_replicas"]

    seen = [await size()]
    loading = asyncio.create_task(load(server))
    while not loading.done() or seen[-1][1]:
        await asyncio.sleep(POLL_S)
        seen.append(await size())
    await asyncio.sleep(3)  # Time at zero must not reach the bill.
    observed, billed = Counter(), Counter()
    for (began, replicas), (ended, _) in pairwise(seen):
        observed[replicas] += ended - began
    for line in (await read("bill"))["data"]:
        if line["unit"] == "hours":
            billed[line["units"]] += 3600 * float(line["quantity"])

    failures = [outcome for outcome in loading.result() if isinstance(outcome, Exception)]
    print("Sizes:", " -> ".join(str(replicas) for replicas, _ in groupby(replicas for _, replicas in seen)))
    print(f"{len(failures)} of {len(loading.result())} requests failed", *failures[:3], sep="\n")
    for replicas in sorted((observed | billed).keys() - {0}):
        print(f"At size {replicas}: {billed[replicas]:.3f} s billed, {observed[replicas]:.3f} s observed")
    print(f"Polls were at most {max(b[0] - a[0] for a, b in pairwise(seen)):.3f} s apart")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = {"source": parser.parse_args().model, "prefix_reuse": False, "chunk_tokens_per_s": CHUNK}
    band = {"max": 2 * CHUNK, "scale_down_s": SCALE_DOWN_S}
    more = {
        "clusters": [{"name": "own", "model": "model", "tenant": "team", "throughput": band}],
        "endpoints": [{"name": "own", "cluster": "own"}],
    }
    with servers.submeter(model, more=more) as server:
        asyncio.run(measure(server))


if __name__ == "__main__":
    main()
