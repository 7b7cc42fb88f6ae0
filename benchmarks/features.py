"""Whole requests of many shapes through the OpenAI SDK, beside llama.cpp's server. Lower is better."""

import argparse
import asyncio
import random
import time
from pathlib import Path

import openai

from benchmarks import servers

PERSON = {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "minimum": 1, "maximum": 99}}
PERSON = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}
PEOPLE = {"type": "object", "properties": {"people": PEOPLE}, "required": ["people"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}


class Workloads:
    def __init__(self, client, prose):
        self._client, self._prose, self._chance = client, prose, random.Random(0)

    def passage(self, characters):
        start = self._chance.randrange(len(self._prose) - characters)
        return {"role": "user", "content": self._prose[start : start + characters]}

    async def reply(self, messages, tokens, **fields):
        fields = {"temperature": 0, "extra_body": {"ignore_eos": "response_format" not in fields}} | fields
        stream = await self._client.chat.completions.create(
            model="model", messages=messages, max_tokens=tokens, stream=True, **fields
        )
        chunks = [chunk.choices[0] async for chunk in stream if chunk.choices]
        assert chunks[-1].finish_reason == "length"
        return {"role": "assistant", "content": "".join(chunk.delta.content or "" for chunk in chunks)}

    async def many(self, count, characters, tokens, **fields):
        await asyncio.gather(*(self.reply([self.passage(characters)], tokens, **fields) for _ in range(count)))

    async def conversation(self, turns):
        messages = []
        for _ in range(turns):
            messages.append(self.passage(400))
            messages.append(await self.reply(messages, 24))


CASES = {
    "One prompt of 36,000 characters, 32 tokens out": (1, 8192, lambda each: each.many(1, 36_000, 32)),
    "64 streams of 64 tokens": (64, 256, lambda each: each.many(64, 200, 64)),
    "8 streams of 128 tokens, top-p 0.9": (8, 512, lambda each: each.many(8, 200, 128, temperature=1, top_p=0.9)),
    "8 streams of 128 tokens, JSON schema": (8, 512, lambda each: each.many(8, 200, 128, response_format=FORMAT)),
    "A conversation of 30 turns": (1, 8192, lambda each: each.conversation(30)),
}
"""With the slots that llama.cpp is given, and the tokens of each."""


async def seconds(server, prose, case):
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0) as client:
        await (workloads := Workloads(client, prose)).many(1, 100, 4)
        began = time.perf_counter()
        await case(workloads)
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="the same model at Q8_0")
    parser.add_argument("--llama-server", help="llama.cpp's server program")
    options = parser.parse_args()
    prose = " ".join(options.text.read_text().split())
    with servers.submeter({"source": options.model}) as server:
        for name, (slots, slot_tokens, case) in CASES.items():
            figures = f"{(ours := asyncio.run(seconds(server, prose, case))):6.2f} s"
            if options.llama_server:
                with servers.llama_cpp(
                    options.llama_server, options.gguf, slots, slot_tokens, "on", ["--cache-prompt"]
                ) as peer:
                    theirs = asyncio.run(seconds(peer, prose, case))
                figures += f"  llama.cpp {theirs:6.2f} s  {theirs / ours:4.1f}x"
            print(f"{name:50} {figures}", flush=True)


if __name__ == "__main__":
    main()
