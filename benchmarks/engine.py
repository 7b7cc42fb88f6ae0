"""Input plus output tokens per second through HTTP, with prefix reuse off."""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from itertools import zip_longest

from benchmarks import servers
from submeter.loadtest import sweep, workloads

PATIENCE_S = 200
"""A server that has had this long sits out the remaining rounds."""


async def tokens_per_second(server, at_once, prompt_tokens, max_tokens, draw):
    async with server.client() as client:
        await workloads.token_ids(client, 64, 8, draw)()
        send = workloads.token_ids(client, prompt_tokens, max_tokens, draw)
        return sweep.Level.of(await sweep.run(send, at_once, requests=at_once), at_once).total_tokens_per_s


def rounds(contender, shape, repeats, results):
    """Pauses after each round, with the server idle."""
    draw, rates, spent_s = random.Random(0), [], 0
    with contender as server:
        while True:
            began = time.monotonic()
            rates.append(asyncio.run(tokens_per_second(server, *shape, draw)))
            results[server.name] = rates, server.megabytes()
            if len(rates) == repeats or (spent_s := spent_s + time.monotonic() - began) > PATIENCE_S:
                return
            yield


def compare(options, workload):
    """The servers take turns, so that a slow spell of the machine does not fall on one alone."""
    at_once, prompt_tokens, max_tokens = shape = [*map(int, workload.replace("x", "/").split("/"))]
    contenders, results = [servers.submeter({"source": options.model, "prefix_reuse": False})], {}
    if options.openvino_python:
        contenders.append(servers.openvino(options.openvino_python, options.gguf))
    for mode in options.flash_attention if options.llama_server else ():
        room = prompt_tokens + max_tokens + 256
        contenders.append(servers.llama_cpp(options.llama_server, options.gguf, at_once, room, mode))
    with contextlib.ExitStack() as stack:
        turns = [rounds(contender, shape, options.repeats, results) for contender in contenders]
        list(zip_longest(*(stack.enter_context(contextlib.closing(each)) for each in turns)))
    ours = statistics.median(results["Submeter"][0])
    for name, (rates, megabytes) in results.items():
        rate = statistics.median(rates)
        figures = f"{rate:7.1f} tokens/s  ours is {ours / rate:4.2f}x  rounds {[*map(round, rates)]}  MB {megabytes}"
        print(f"{workload:12} {name:32} {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="the same model at Q8_0, for the peers")
    parser.add_argument("--llama-server", help="llama.cpp's server program")
    parser.add_argument("--flash-attention", nargs="+", default=["on", "off"], help="llama.cpp runs once with each")
    parser.add_argument("--openvino-python", help="see openvino_server.py")
    parser.add_argument("--workloads", nargs="+", default=["8x2048/256", "1x128/128"], metavar="AT_ONCExIN/OUT")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    options = parser.parse_args()

    for workload in options.workloads:
        compare(options, workload)


if __name__ == "__main__":
    main()
