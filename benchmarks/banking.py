"""Tunes on Banking77 through the API with default settings, and scores the result through an endpoint."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from benchmarks import servers


def read(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def tune(sdk, examples, method):
    file = sdk.files.create(file=("train.jsonl", "\n".join(map(json.dumps, examples)).encode()), purpose="fine-tune")
    job = sdk.fine_tuning.jobs.create(model="model", training_file=file.id, method={"type": method}, seed=0)
    while not (job := sdk.fine_tuning.jobs.retrieve(job.id)).finished_at:
        time.sleep(1)
    if job.error:
        raise SystemExit(job.error.message)
    return job


def accuracy(sdk, endpoint, examples):
    def right(example):
        messages = [{"role": "user", "content": example["prompt"]}]
        reply = sdk.chat.completions.create(model=endpoint, messages=messages, temperature=0, max_tokens=24)
        return reply.choices[0].message.content == example["completion"]

    with ThreadPoolExecutor(16) as pool:
        return sum(pool.map(right, examples)) / len(examples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSONL with prompt and completion")
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102], help="each draws its own eight intents")
    options = parser.parse_args()
    train, test = read(options.train), read(options.test)

    with servers.submeter({"source": options.model}) as server:
        server.key, served = server.tenant_keys["operator"], {}
        sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
        for seed in options.seeds:
            draw = random.Random(seed)
            intents = draw.sample(sorted({example["completion"] for example in train}), 8)
            examples = [
                each for intent in intents for each in draw.sample([e for e in train if e["completion"] == intent], 20)
            ]
            for method in ("lora", "t-few"):
                job, name = tune(sdk, examples, method), f"{method}-{seed}"
                server.call("/admin/endpoints", {"name": name, "cluster": "model", "model": job.fine_tuned_model})
                served[name] = [example for example in test if example["completion"] in intents]
                print(f"{name}: tuned in {job.finished_at - job.created_at} s", flush=True)
        for precision in ("auto", "exact"):
            server.call("/admin/models/model", {"precision": precision}, method="PATCH")
            for name, examples in served.items():
                print(f"{name}, {precision}: {accuracy(sdk, name, examples):.1%} of {len(examples)}", flush=True)


if __name__ == "__main__":
    main()
