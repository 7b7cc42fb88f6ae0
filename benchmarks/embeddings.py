"""Texts a second through HTTP, beside sentence-transformers in its own process."""

import argparse
import asyncio
import re
import time
from pathlib import Path

import aiohttp
from sentence_transformers import SentenceTransformer

from benchmarks import servers


async def served(server, calls, clients):
    async def client():
        for texts in pending:
            body = {"model": "model", "input": texts, "encoding_format": "base64", "truncate": "END"}
            async with http.post(f"{server.url}/v1/embeddings", json=body, raise_for_status=True) as response:
                await response.read()

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {server.key}"}) as http:
        pending = iter(calls)
        await asyncio.gather(*(client() for _ in range(clients)))


def rate(calls, run):
    run(calls[:1])
    began = time.perf_counter()
    run(calls)
    return sum(map(len, calls)) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    prose = " ".join(options.text.read_text("utf-8").split())
    sentences, passages = re.split(r"(?<=[.?!]) ", prose)[:768], re.findall(".{900}", prose)[:192]
    singly = [[sentence] for sentence in sentences]
    workloads = {
        "32 clients, a sentence each": (singly, 32),
        "1 client, a sentence": (singly, 1),
        "96 sentences a call": ([sentences[at : at + 96] for at in range(0, len(sentences), 96)], 1),
        "96 passages a call": ([passages[:96], passages[96:]], 1),
    }
    peer = SentenceTransformer(options.model, device="cpu")
    with servers.submeter({"source": options.model, "kind": "embedding"}) as server:
        for name, (calls, clients) in workloads.items():
            ours = rate(calls, lambda some, clients=clients: asyncio.run(served(server, some, clients)))
            theirs = rate(calls, lambda some: [peer.encode(texts) for texts in some])
            print(f"{name:28} {ours:6.0f} against {theirs:6.0f} texts/s, {ours / theirs:.2f}x", flush=True)


if __name__ == "__main__":
    main()
