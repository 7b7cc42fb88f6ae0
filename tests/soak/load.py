"""Clients that ask for all sorts of things, hang up at random, and remember what was acknowledged."""

import asyncio
from collections import Counter

import aiohttp

from tests.support.batches import CHAT, line
from tests.support.upstream import delta, usage


class Load:
    def __init__(self, team, chance):
        self.team, self.chance = team, chance
        self.acknowledged, self.files, self.batches = {}, {}, {}
        self.statuses, self.generated = Counter(), 0

    def script(self, body):
        """For the scripted model, whose every token is counted."""
        count = self.chance.randint(1, body["max_tokens"])
        for _ in range(count):
            self.generated += 1
            yield delta(" w")
        yield from (delta(finish="stop"), usage(7, count), "[DONE]")

    def text(self):
        """There are few, so that the response cache is soon as large as it will get."""
        return f"Count to {self.chance.randrange(50)}"

    async def keep(self, ask, pause_s):
        while True:
            patience_s = self.chance.choice([self.chance.uniform(0, pause_s), 30, 30])
            try:
                await asyncio.wait_for(ask(), patience_s)
            except TimeoutError, aiohttp.ClientError, RuntimeError:  # The last is a session closed by a restart.
                self.statuses["cut"] += 1
            await asyncio.sleep(pause_s)

    async def chat(self, model):
        stream, text = self.chance.random() < 0.5, self.text()
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        options |= {"headers": {"X-cb-cache": "none"}} if self.chance.random() < 0.7 else {}
        answer = await self._note(self.team.chat(text, model=model, max_tokens=self.chance.randint(1, 32), **options))
        if answer.status == 200 and (not stream or answer.text.endswith("data: [DONE]\n\n")):
            told = answer.events[-1]["usage"] if stream else answer["usage"]
            self.acknowledged[answer.headers["x-request-id"]] = told["prompt_tokens"], told["completion_tokens"]

    async def embed(self):
        answer = await self._note(self.team.embed(["A sentence"] * self.chance.randint(1, 4)))
        if answer.status == 200:
            self.acknowledged[answer.headers["x-request-id"]] = answer["usage"]["prompt_tokens"], 0

    async def batch(self):
        count = self.chance.randint(1, 100)
        text = "\n".join(line(number, self.text(), model="scripted") for number in range(count))
        (form := aiohttp.FormData({"purpose": "batch"})).add_field("file", text.encode(), filename="in.jsonl")
        if (file := await self._note(self.team.call("POST", "/v1/files", data=form))).status == 200:
            self.files[file["id"]], order = text, {"input_file_id": file["id"], "endpoint": CHAT}
            if (made := await self._note(self.team.call("POST", "/v1/batches", order))).status == 200:
                self.batches[made["id"]] = count

    async def _note(self, call):
        answer = await call
        self.statuses[answer.status] += 1
        return answer
