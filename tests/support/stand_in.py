"""A program that stands in for `vllm serve`, and for any server that `engine: command` starts.

It takes vLLM's flags and keeps vLLM's rules for keys, adapters and counting. Like vLLM, it has a child process, and
drops its replies when it is told to stop. It writes all that it is told to the file that `JOURNAL` names.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from aiohttp import web

JOURNAL = Path(os.environ["JOURNAL"])
RELEASE = JOURNAL.with_name("release")
"""A request with `user: held` stops after two tokens of each choice, until this file exists."""
VALUES = """host port served-model-name revision tokenizer-revision max-model-len max-num-seqs tensor-parallel-size
runner scheduling-policy allowed-media-domains max-lora-rank max-loras max-cpu-loras tool-call-parser
gpu-memory-utilization generation-config"""
SWITCHES = "no-enable-prefix-caching enable-prompt-tokens-details disable-uvicorn-access-log enable-lora"

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="*")
for flag in VALUES.split():
    parser.add_argument(f"--{flag}")
for flag in SWITCHES.split():
    parser.add_argument(f"--{flag}", action="store_true")
options, loras = parser.parse_args(), {}
context = int(options.max_model_len or 4096)


def note(kind, **fields):
    with JOURNAL.open("a") as journal:
        print(json.dumps({"kind": kind, **fields}), file=journal)


def refusal(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


@web.middleware
async def guard(request, handler):
    if request.headers.get("Authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
        return refusal(401, "Unauthorized")
    if request.method == "POST":
        note(request.path.removeprefix("/v1/"), **await request.json())
    return await handler(request)


async def models(_):
    return web.json_response({"data": [{"id": options.served_model_name, "max_model_len": context}]})


async def load(request):
    body = await request.json()
    if body["lora_name"] in loras:
        return refusal(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
    if not Path(body["lora_path"], "adapter_config.json").exists():
        return refusal(404, f"No adapter found for {body['lora_path']}")
    loras[body["lora_name"]] = body["lora_path"]
    return web.Response(text="Success")


async def unload(request):
    del loras[(await request.json())["lora_name"]]
    return web.Response(text="Success")


async def embed(request):
    texts = (await request.json())["input"]
    data = [{"index": index, "embedding": [1.0, 0.0]} for index in range(len(texts))]
    return web.json_response({"data": data, "usage": {"prompt_tokens": sum(map(len, texts))}})


async def tokenize(request):
    return web.json_response({"tokens": list((await request.json())["prompt"].encode())})


async def chat(request):
    body = await request.json()
    if body["model"] not in (options.served_model_name, *loras):
        return refusal(404, f"The model `{body['model']}` does not exist.")
    length, choices = body.get("max_tokens", 5), body.get("n", 1)
    if length > context:
        return refusal(400, f"max_tokens={length} cannot be greater than max_model_len=max_total_tokens={context}.")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(parts, generated):
        event = {"choices": parts, "usage": {"prompt_tokens": 7, "completion_tokens": generated}}
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    for count in range(1, length + 1):
        for index in range(choices):
            finish = "length" if count == length else None
            await send([{"index": index, "delta": {"content": "w"}, "finish_reason": finish}], count)
        while body.get("user") == "held" and count == 2 and not RELEASE.exists():
            await asyncio.sleep(0.02)
    await send([], length * choices)
    await response.write(b"data: [DONE]\n\n")
    return response


child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
cores = sorted(os.sched_getaffinity(0))
note(
    "start",
    options=vars(options),
    argv=sys.argv,
    environment=dict(os.environ),
    cores=cores,
    pids=[os.getpid(), child.pid],
)
app = web.Application(middlewares=[guard])
app.add_routes(
    [web.get("/v1/models", models), web.post("/v1/chat/completions", chat), web.post("/v1/embeddings", embed)]
)
app.add_routes([web.post("/v1/completions", chat), web.post("/tokenize", tokenize)])
if options.enable_lora and os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1":
    app.add_routes([web.post("/v1/load_lora_adapter", load), web.post("/v1/unload_lora_adapter", unload)])
web.run_app(app, host=options.host, port=int(options.port), handle_signals=False, handler_cancellation=True)
