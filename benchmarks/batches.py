"""A batch's throughput, what it does to live requests, and how it scales with its size."""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from benchmarks import engine, servers
from submeter.loadtest import workloads


def start(server, bodies, url):
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "in.jsonl")).open("w") as file:
            for number, body in enumerate(bodies):
                print(json.dumps({"custom_id": str(number), "method": "POST", "url": url, "body": body}), file=file)
        began = time.perf_counter()
        upload = sdk.files.create(file=path, purpose="batch")
    return began, sdk.batches.create(input_file_id=upload.id, endpoint=url, completion_window="24h").id


def finish(server, began, batch_id):
    while (batch := server.call(f"/v1/batches/{batch_id}"))["status"] != "completed":
        time.sleep(0.2)
    if batch["request_counts"]["failed"]:
        raise SystemExit(f"Lines failed: {batch}")
    return time.perf_counter() - began, batch["usage"]["total_tokens"]


def standard_lines(count):
    for _ in range(count):
        prompt = random.choices(range(100, 30_000), k=2048)
        yield {"model": "model", "prompt": prompt, "max_tokens": 256, "temperature": 0, "ignore_eos": True}


async def first_token_p95(server):
    async with server.client() as client:
        send, waits = workloads.token_ids(client, 128, 4, random.Random(0)), []
        for _ in range(40):
            await asyncio.sleep(random.uniform(0.3, 0.7))
            waits.append((await send()).first_token_s)
    return statistics.quantiles(waits, n=20)[-1]


def with_a_model(source):
    with servers.submeter({"source": source, "prefix_reuse": False}) as server:
        live = asyncio.run(engine.tokens_per_second(server, 8, 2048, 256, random.Random(0)))
        seconds, tokens = finish(server, *start(server, standard_lines(24), "/v1/completions"))
        print(
            f"A batch gets {tokens / seconds:.0f} tokens/s, {tokens / seconds / live:.0%} of 8 live requests",
            flush=True,
        )
        idle = asyncio.run(first_token_p95(server))
        start(server, standard_lines(200), "/v1/completions")
        busy = asyncio.run(first_token_p95(server))
        print(f"First token p95: {idle:.3f} s alone, {busy:.3f} s beside a batch, {busy / idle:.2f}x", flush=True)


def at_scale(lines):
    body = {"model": "model", "messages": [{"role": "user", "content": "word " * 790}], "max_tokens": 16}
    with (
        servers.instant_upstream(None) as upstream,
        servers.submeter(servers.remote(upstream)) as server,
        ThreadPoolExecutor() as pool,
    ):
        idle = peak = server.megabytes()[0]
        work = pool.submit(lambda: finish(server, *start(server, [body] * lines, "/v1/chat/completions")))
        while not work.done():
            peak = max(peak, server.megabytes()[0])
            time.sleep(0.05)
        print(f"{lines:6,} lines of 4 KB: {work.result()[0]:.1f} s, {peak - idle} MB added", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    for lines in (5000, 50_000):
        at_scale(lines)
    with_a_model(options.model)


if __name__ == "__main__":
    main()
