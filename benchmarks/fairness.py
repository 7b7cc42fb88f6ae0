"""One tenant's time to first token while another keeps 64 requests open, and the shares of two that both do."""

import argparse
import asyncio
import contextlib
import math
import random
import statistics
import time

from benchmarks import servers
from submeter.loadtest import sweep, workloads

FLOOD = 64
WEIGHTS = {"light": 1, "heavy": 3}


@contextlib.asynccontextmanager
async def flood(server, tenant, prompt_tokens, max_tokens, draw):
    finished = []
    async with server.client(tenant) as client:
        send = workloads.token_ids(client, prompt_tokens, max_tokens, draw)

        async def send_and_keep():
            finished.append(await send())

        flooding = asyncio.create_task(sweep.run(send_and_keep, FLOOD, requests=0, seconds=math.inf))
        yield finished
        flooding.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await flooding


async def first_token_s(server, probes):
    draw, waits = random.Random(0), []
    async with server.client("light") as client, flood(server, "heavy", 128, 128, draw):
        probe = workloads.token_ids(client, 128, 4, draw)
        for _ in range(probes):
            await asyncio.sleep(1.3)
            waits.append((await probe()).first_token_s)
    return statistics.median(waits), max(waits)


async def share(server, seconds):
    """The heavy tenant's tokens over the light one's. Their requests differ in size."""
    draw = random.Random(0)
    async with flood(server, "light", 96, 64, draw) as light, flood(server, "heavy", 48, 32, draw) as heavy:
        settled = time.perf_counter() + 5
        await asyncio.sleep(5 + seconds)
    served = [sum(timing.tokens for timing in done if timing.ended > settled) for done in (heavy, light)]
    return served[0] / served[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="the same model at Q8_0")
    parser.add_argument("--llama-server", help="llama.cpp's server program")
    options = parser.parse_args()
    line = "{:32} first token: median {:.3f} s, worst {:.3f} s"

    with servers.submeter({"source": options.model, "prefix_reuse": False}, WEIGHTS) as server:
        print(line.format(server.name, *asyncio.run(first_token_s(server, 9))), flush=True)
        print(f"Weights 3:1 got tokens {asyncio.run(share(server, 30)):.2f}:1", flush=True)
    if options.llama_server:
        with servers.llama_cpp(options.llama_server, options.gguf, 16, 512, "off") as server:
            print(line.format(server.name, *asyncio.run(first_token_s(server, 5))))


if __name__ == "__main__":
    main()
