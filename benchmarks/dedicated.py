"""How fast a dedicated cluster wakes from zero, and what a saturated shared endpoint beside it costs it."""

import argparse
import asyncio
import random
import statistics
import time

from benchmarks import servers
from submeter.loadtest import workloads
from submeter.loadtest.client import Client, Target


async def measure(server):
    draw = random.Random(0)
    async with Client.open(Target(f"{server.url}/v1", "own", server.tenant_keys["light"])) as own:
        began = time.perf_counter()
        await workloads.token_ids(own, 16, 1, draw)()
        print(f"The first reply from zero took {time.perf_counter() - began:.1f} s", flush=True)

        async def rate():
            began, send = time.perf_counter(), workloads.token_ids(own, 512, 128, draw)
            timings = await asyncio.gather(*(send() for _ in range(8)))
            return sum(timing.tokens for timing in timings) / (time.perf_counter() - began)

        await rate()
        changes = []
        for _ in range(7):
            alone = await rate()
            async with server.client("heavy") as shared:
                send = workloads.token_ids(shared, 128, 128, draw)

                async def flood(send=send):
                    while True:
                        await send()

                floods = [asyncio.create_task(flood()) for _ in range(64)]
                beside = await rate()
                for task in floods:
                    task.cancel()
                await asyncio.wait(floods)
            changes.append(beside / alone - 1)
        print(f"The flood changes its throughput by {statistics.median(changes):+.1%}, at worst {min(changes):+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = {"source": parser.parse_args().model, "prefix_reuse": False, "chunk_tokens_per_s": 1000}
    more = {
        "clusters": [{"name": "own", "model": "model", "tenant": "light", "throughput": {"max": 1000}}],
        "endpoints": [{"name": "own", "cluster": "own"}],
    }
    with servers.submeter(model, {"light": 1, "heavy": 1}, more=more) as server:
        asyncio.run(measure(server))


if __name__ == "__main__":
    main()
