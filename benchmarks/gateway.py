"""The gateway on one core, before an instant upstream. The upstream and wrk share a second core."""

import argparse
import os

from benchmarks import servers, wrk
from benchmarks.instant import LONG, LONG_CHUNKS

STREAM = wrk.CHAT | {"messages": [{"role": "user", "content": LONG}], "stream": True, "max_tokens": LONG_CHUNKS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", help="the litellm program")
    parser.add_argument(
        "--database-url", help="an empty PostgreSQL database, whose server should be on the second core"
    )
    parser.add_argument("--seconds", type=int, default=8)
    options = parser.parse_args()
    own, other = sorted(os.sched_getaffinity(0))[:2]

    with servers.instant_upstream(other) as upstream:
        _, direct_ms = wrk.measure(upstream, 1, 2, other)
        contenders = {"SQLite": servers.submeter(servers.remote(upstream), core=own)}
        if url := options.database_url:
            contenders["PostgreSQL"] = servers.submeter(
                servers.remote(upstream), core=own, options=["--database-url", url]
            )
        if options.litellm:
            contenders["LiteLLM"] = servers.litellm(options.litellm, upstream, own)
        for name, contender in contenders.items():
            with contender as server:
                added_ms = wrk.measure(server, 1, options.seconds, other)[1] - direct_ms
                rate, _ = wrk.measure(server, 32, options.seconds, other)
                chunks = LONG_CHUNKS * wrk.measure(server, 8, options.seconds, other, STREAM)[0]
                figures = f"{rate:6.0f} requests/s at 32  {added_ms:6.2f} ms added at 1  {chunks:7.0f} chunks/s at 8"
                figures += f"  MB {server.megabytes()}"
                print(f"{name:10} {figures}", flush=True)


if __name__ == "__main__":
    main()
