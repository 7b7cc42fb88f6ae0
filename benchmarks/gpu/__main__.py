"""Tokens per second through the worker's HTTP, on a random checkpoint with Llama 3.1 8B's shapes, beside a peer.

The peer is vLLM if it is on the PATH, and otherwise transformers' continuous batching.
"""

import argparse
import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import torch

from benchmarks.gpu.checkpoint import CONFIG, LORA_RANK, write_adapter, write_checkpoint
from benchmarks.gpu.workloads import WORKLOADS, measure_rate

KEY = "benchmark"
ADAPTER_COUNT = 16
PEER_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@contextlib.contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def serve_worker(directory, precision):
    spec = {"source": str(directory / "model"), "revision": None, "secret": KEY, "precision": precision}
    start = time.monotonic()
    command = [sys.executable, "-m", "submeter.engine", "serve"]
    with run_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        print(json.dumps(spec | {"cache_dir": str(directory / "cache")}), file=process.stdin, flush=True)
        report = json.loads(next(line for line in process.stdout if line.startswith('{"type":')))
        print(f"The worker reported after {time.monotonic() - start:.0f} s: {report}", flush=True)
        yield f"http://127.0.0.1:{report['port']}", report["precision"]


@contextlib.contextmanager
def serve_vllm(directory, arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["vllm", "serve", directory / "model", "--served-model-name", "model", "--host", "127.0.0.1"]
    with run_process([*command, "--port", str(port), *arguments], env=os.environ | PEER_ENVIRONMENT) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"


def measure_server(name, url, workloads=WORKLOADS, field_sets=({},), round_count=3):
    rates = {}
    for workload in workloads:
        rates[str(workload)] = rate = asyncio.run(measure_rate(url, KEY, workload, field_sets, round_count))
        print(f"{name}, {workload}: {rate:,.0f} tokens/s", flush=True)
    return {name: rates}


def measure_worker(directory, precision, adapters):
    with serve_worker(directory, precision) as (url, used_precision):
        name = f"Submeter {used_precision}"
        results = measure_server(name, url, round_count=3 if precision == "auto" else 1)
        if precision == "auto":
            sampled = [{"temperature": 0.8, "top_p": 0.9}]
            results |= measure_server(f"{name}, top_p 0.9", url, WORKLOADS[:2], sampled, round_count=1)
            for method, paths in adapters.items():
                field_sets = [{"adapter": str(path)} for path in paths]
                results |= measure_server(f"{name}, {len(paths)} {method}", url, WORKLOADS, field_sets, round_count=1)
    return results


def measure_vllm(directory, lora_paths):
    results = {}
    for name, arguments in (("vLLM", []), ("vLLM fp8", ["--quantization", "fp8"])):
        with serve_vllm(directory, arguments) as url:
            results |= measure_server(name, url)
    arguments = [
        "--enable-lora",
        "--max-loras",
        str(ADAPTER_COUNT),
        "--max-lora-rank",
        str(LORA_RANK),
        "--lora-modules",
    ]
    with serve_vllm(directory, [*arguments, *(f"{path.name}={path}" for path in lora_paths)]) as url:
        field_sets = [{"model": path.name} for path in lora_paths]
        return results | measure_server(f"vLLM, {ADAPTER_COUNT} lora", url, WORKLOADS, field_sets, round_count=1)


def measure_transformers(directory, timeout_s):
    command = [sys.executable, "-m", "benchmarks.gpu.transformers_peer", directory / "model"]
    try:
        output = subprocess.check_output(command, timeout=timeout_s, env=os.environ | PEER_ENVIRONMENT)
    except subprocess.SubprocessError as error:
        print(f"transformers did not finish: {error}")
        output = error.output or b""
    return {"transformers": dict(map(json.loads, output.splitlines()))}


def print_table(results):
    """Each rate is followed by its ratio to the first row's."""
    first = next(iter(results.values()))
    print(f"\n{'tokens/s':32}" + "".join(f"{name:>20}" for name in first))
    for name, rates in results.items():
        cells = (f"{rates[each]:,.0f} ({rates[each] / first[each]:.2f})" if each in rates else "-" for each in first)
        print(f"{name:32}" + "".join(f"{cell:>20}" for cell in cells))


def run_benchmark(directory, options):
    adapters = {
        method: [directory / f"{method}-{index}" for index in range(ADAPTER_COUNT)] for method in ("lora", "t-few")
    }
    if not (directory / "model").exists():
        write_checkpoint(directory / "model", CONFIG)
        for method, paths in adapters.items():
            for path in paths:
                write_adapter(path, CONFIG, method)
        torch.cuda.empty_cache()
    results = {}
    for precision in options.precisions:
        results |= measure_worker(directory, precision, adapters)
    if shutil.which("vllm"):
        results |= measure_vllm(directory, adapters["lora"])
    elif options.transformers_timeout_s:
        results |= measure_transformers(directory, options.transformers_timeout_s)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print_table(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, help="keeps the 18 GB of checkpoint and adapters between runs")
    parser.add_argument("--precisions", nargs="+", default=["auto", "bfloat16"])
    parser.add_argument("--transformers-timeout-s", type=int, default=150, help="0 skips that peer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark((options.directory or Path(temporary_directory)).absolute(), options)


if __name__ == "__main__":
    main()
