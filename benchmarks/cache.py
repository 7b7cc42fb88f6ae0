"""Exact cache hits and the keyword filter, with the gateway on one core before an instant upstream."""

import argparse
import contextlib
import json
import os
import random
import statistics
import string
import time
from http.client import HTTPConnection

from benchmarks import servers, wrk

PROSE = "The committee met on Tuesday to review the budget, and agreed that Ann would report back in May. "


def word(seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=8))


def exact_hits(upstream, options, own, other):
    contenders = [servers.submeter(servers.remote(upstream), core=own, endpoint={"cache": {"mode": "standard"}})]
    contenders += [servers.litellm(options.litellm, upstream, own, cache=True)] if options.litellm else []
    for contender in contenders:
        with contender as server:
            print(f"{server.name:10} exact hit {wrk.measure(server, 1, 5, other)[1]:6.3f} ms", flush=True)


def timer(stack, server, body):
    """A function that makes one request, and returns its milliseconds."""
    connection = stack.enter_context(contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))))
    sent, headers = json.dumps(body).encode(), {"Authorization": f"Bearer {server.key}"}

    def once():
        began = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", sent, headers)
        if b"Hello" not in (answer := connection.getresponse().read()):
            raise SystemExit(f"{server.name} answered {answer}")
        return 1000 * (time.perf_counter() - began)

    return once


def keywords(upstream, own, other):
    """Requests take turns, since the difference is smaller than the machine's drift.

    The gateway's time is what a request takes beyond one that goes straight to the upstream.
    """
    listed = ", ".join(f"{word(n).title()}{f' {word(-n)}' * (n % 5 == 0)}" for n in range(10_000))
    more = {"endpoints": [{"name": "strict", "cluster": "model", "shared": True, "keywords": listed}]}
    with servers.submeter(servers.remote(upstream), core=own, more=more) as server, contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {other})
        for text in ("Say hello.", PROSE * 10, PROSE * 100):
            body = wrk.CHAT | {"messages": [{"role": "user", "content": text}]}
            ways = ((upstream, "model"), (server, "model"), (server, "strict"))
            timers, draw = {timer(stack, to, body | {"model": name}): [] for to, name in ways}, random.Random(0)
            for once in draw.choices(list(timers), k=6000):
                timers[once].append(once())
            direct, plain, strict = map(statistics.median, timers.values())
            added = f"{(strict - plain) / (plain - direct):.1%} to the gateway's {plain - direct:.3f} ms"
            print(f"10,000 keywords add {added}, for a prompt of {len(text):,} characters", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", help="the litellm program")
    options = parser.parse_args()
    own, other = sorted(os.sched_getaffinity(0))[:2]

    with servers.instant_upstream(other) as upstream:
        exact_hits(upstream, options, own, other)
        keywords(upstream, own, other)


if __name__ == "__main__":
    main()
