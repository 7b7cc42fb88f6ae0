"""Sixteen requests on sixteen adapters, beside the base model alone and llama.cpp's server. Then fifty, for memory."""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks import servers
from tests.support.adapters import random_adapter

AT_ONCE, TOKENS = 16, 64


async def rate(server, extras):
    async def complete(extra):
        body = {"model": "model", "prompt": random.choices(range(100, 30_000), k=TOKENS), "max_tokens": TOKENS}
        body |= {"temperature": 0, "ignore_eos": True, **extra}
        async with http.post(f"{server.url}/v1/completions", json=body, raise_for_status=True) as response:
            return (await response.json())["usage"]["total_tokens"]

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {server.key}"}) as http:
        began = time.perf_counter()
        return sum(await asyncio.gather(*map(complete, extras))) / (time.perf_counter() - began)


def as_gguf(folder, layers):
    """Queries and keys are left in PEFT's row order, which changes the answers and not the work."""
    writer, names = (
        gguf.GGUFWriter(folder / "lora.gguf", "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
    )
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 16)
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, _, side = name.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        writer.add_tensor(f"{names.get_name(module)}.weight.{side.lower()}", tensor.half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "lora.gguf"


def add(server, folder):
    """Returns the seconds from asking for the endpoint to its first answer."""
    command = [sys.executable, "-m", "submeter", "--url", server.url, "--key", server.key, "custom-models", "import"]
    name = subprocess.check_output([*command, folder, "--model", "model"], text=True).strip()
    began = time.perf_counter()
    server.call("/admin/endpoints", {"name": folder.name, "cluster": "model", "model": name})
    server.call("/v1/completions", {"model": folder.name, "prompt": "Hello", "max_tokens": 1})
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="the same model at Q8_0")
    parser.add_argument("--llama-server", help="llama.cpp's server program")
    options = parser.parse_args()
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            kind: [Path(scratch, f"{kind}-{n}") for n in range(count)] for kind, count in (("lora", 33), ("t-few", 16))
        }
        for kind, several in folders.items():
            for seed, folder in enumerate(several):
                random_adapter(base, folder, kind, seed)
        with servers.submeter({"source": options.model, "prefix_reuse": False}) as server:
            server.key = server.tenant_keys["operator"]
            mixes = {"base": [{}] * AT_ONCE} | {
                k: [{"model": f.name} for f in several[:AT_ONCE]] for k, several in folders.items()
            }
            asyncio.run(rate(server, mixes["base"]))
            before = server.megabytes()[1]
            waits = [add(server, folder) for several in folders.values() for folder in several]
            files = sum(path.stat().st_size for path in Path(scratch).glob("*/*.safetensors")) / 1e6
            print(f"{len(waits)} models of {files:.0f} MB added {server.megabytes()[1] - before} MB to the replica")
            print(f"A new endpoint answered in at most {max(waits):.2f} s")
            rounds = [{name: asyncio.run(rate(server, mix)) for name, mix in mixes.items()} for _ in range(9)]
            ours = {name: statistics.median(each[name] for each in rounds) for name in mixes}
            for name, tokens in ours.items():
                print(f"{name:6} {tokens:5.0f} tokens/s, {tokens / ours['base']:.0%} of the base model", flush=True)
        loras = [as_gguf(folder, base.config.num_hidden_layers) for folder in folders["lora"][:AT_ONCE]]
        for mode in ("on", "off") if options.llama_server else ():
            more = ["--lora", ",".join(map(str, loras)), "--lora-init-without-apply"]
            with servers.llama_cpp(options.llama_server, options.gguf, AT_ONCE, 256, mode, more) as server:
                mix = [{"lora": [{"id": n, "scale": 1}]} for n in range(AT_ONCE)]
                theirs = max(asyncio.run(rate(server, mix)) for _ in range(2))
                print(f"{server.name}: {theirs:.0f} tokens/s on the LoRAs; ours is {ours['lora'] / theirs:.1f}x")


if __name__ == "__main__":
    main()
