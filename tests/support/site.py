"""A running server as its users see it: in this process with a clock to set, or as a real command."""

import asyncio
import contextlib
import inspect
import json
import os
import socket
import sys
from dataclasses import dataclass
from datetime import datetime

import aiohttp
import openai
import psutil

from submeter import app
from submeter.settings import Settings

ADMIN = "sk-operator-of-the-tests"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
HELLO = [{"role": "user", "content": "Hello"}]


def config_for(model, **endpoint):
    return {
        "models": [{"name": "base", **model}],
        "clusters": [{"name": "pool", "model": "base"}],
        "endpoints": [{"name": "chat", "cluster": "pool", "shared": True, **endpoint}],
    }


def with_embedder(config, model):
    config["models"].append({"name": "embedder", "kind": "embedding", **model})
    config["clusters"].append({"name": "vectors", "model": "embedder"})
    config["endpoints"].append({"name": "embed", "cluster": "vectors", "shared": True})
    return config


def remote(upstream):
    """It stands in for a model of our own, so it offers dedicated clusters."""
    offers = {"hosting": {}, "fine_tuning": {}}
    return {"engine": "remote", "url": upstream.url, "source": "its-name", "context_tokens": 8192, **offers}


async def eventually(check, patience_s=120):
    """The limit only ends a test that has already failed."""
    async with asyncio.timeout(patience_s):
        while True:
            result = check()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.02)


class Clock:
    def __init__(self):
        self.set("2030-06-15T12:00:00Z")

    def set(self, moment):
        self.now = datetime.fromisoformat(moment).timestamp()

    def __call__(self):
        return self.now


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    def __getitem__(self, field):
        return json.loads(self.text)[field]

    @property
    def code(self):
        return self.status, self["error"]["code"]

    @property
    def message(self):
        return self["error"]["message"]

    @property
    def said(self):
        """The first choice's text and finish reason, streamed or not."""
        if not self.events:
            return self["choices"][0]["message"]["content"], self["choices"][0]["finish_reason"]
        choices = [event["choices"][0] for event in self.events if event["choices"]]
        return "".join(choice["delta"].get("content", "") for choice in choices), choices[-1]["finish_reason"]

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]


class User:
    """The holder of one key."""

    def __init__(self, site, key):
        self.site, self.key = site, key

    def open(self, method, path, body=None, headers=None, **options):
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        return self.site.http.request(method, self.site.url + path, json=body, headers=headers, **options)

    async def call(self, method, path, body=None, **options):
        async with self.open(method, path, body, **options) as response:
            return Answer(response.status, response.headers, await response.text())

    async def ok(self, method, path, body=None, **options):
        answer = await self.call(method, path, body, **options)
        assert answer.status == 200, answer.text
        return json.loads(answer.text)

    def chat(self, text=None, headers=None, **fields):
        messages = HELLO if text is None else [{"role": "user", "content": text}]
        body = {"model": "chat", "messages": messages, **fields}
        return self.call("POST", "/v1/chat/completions", body, headers=headers)

    def stream(self, **fields):
        return self.open("POST", "/v1/chat/completions", {"model": "chat", "messages": HELLO, "stream": True, **fields})

    def embed(self, given, **fields):
        return self.call("POST", "/v1/embeddings", {"model": "embed", "input": given, **fields})

    async def quota(self):
        quota = await self.ok("GET", "/v1/quota")
        return quota["used"], quota["reserved"]

    async def settled(self):
        """The tokens used, once nothing is reserved."""

        async def idle():
            return (await self.quota())[1] == 0

        await eventually(idle)
        return (await self.quota())[0]

    @property
    def sdk(self):
        client = openai.AsyncOpenAI(base_url=f"{self.site.url}/v1", api_key=self.key, max_retries=0)
        self.site.stack.push_async_callback(client.close)
        return client


class Site:
    def __init__(self, url, http, stack):
        self.url, self.http, self.stack = url, http, stack
        self.operator, self.stranger = User(self, ADMIN), User(self, None)

    async def tenant(self, name=None, role="user", **fields):
        name = name or f"team-{os.urandom(4).hex()}"
        await self.operator.ok("POST", "/admin/tenants", {"name": name, **fields})
        user = await self.key(name, role=role)
        user.name = name
        return user

    async def key(self, tenant, **fields):
        return User(self, (await self.operator.ok("POST", f"/admin/tenants/{tenant}/keys", fields))["key"])

    async def set(self, endpoint="chat", **fields):
        await self.operator.ok("PATCH", f"/admin/endpoints/{endpoint}", fields)

    async def ledger(self, tenant, column="completion_tokens"):
        rows = (await self.operator.ok("GET", f"/admin/usage?tenant={tenant}&since=2000-01-01"))["data"]
        return sum(row[column] for row in rows)

    async def cluster_is(self, state, name="pool"):
        async def reached():
            cluster = await self.operator.ok("GET", f"/admin/clusters/{name}")
            assert cluster["state"] != "failed" or state in ("failed", "ready again"), cluster["reason"]
            return cluster["state"] == state.removesuffix(" again") and cluster

        return await eventually(reached, 400)

    async def ready(self):
        for cluster in (await self.operator.ok("GET", "/admin/clusters"))["data"]:
            if cluster["replicas"]:
                await self.cluster_is("ready", cluster["name"])
        return self


@contextlib.asynccontextmanager
async def _visited(url):
    async with contextlib.AsyncExitStack() as stack:
        yield Site(
            url, await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))), stack
        )


@contextlib.asynccontextmanager
async def in_process(data_dir, config, clock, **environment):
    read = Settings.read(data_dir)
    settings = Settings(data_dir, read.cache_dir, {**read.environment, "SUBMETER_ADMIN_KEY": ADMIN, **environment})
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # uvloop does this for the real command.
        url = app.local_url(listener)
        async with (
            app.running(settings, config, clock=clock) as services,
            app.listening(services, listener),
            _visited(url) as site,
        ):
            yield site


@contextlib.asynccontextmanager
async def as_command(data_dir, config=None, *arguments, key=ADMIN):
    data_dir.mkdir(exist_ok=True)
    (data_dir / "url").unlink(missing_ok=True)
    if config:
        (data_dir / "config.yaml").write_text(json.dumps(config))
        arguments = ["--config", data_dir / "config.yaml", *arguments]
    with (data_dir / "log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "submeter", "serve", "--port", "0", "--data-dir", data_dir, *arguments],
            env=os.environ | {"SUBMETER_ADMIN_KEY": key},
            stdout=log,
            stderr=log,
        )

    def listening():
        assert process.returncode is None, (data_dir / "log").read_text()
        return (data_dir / "url").exists() and (data_dir / "url").read_text()

    try:
        async with _visited(await eventually(listening)) as site:
            site.process, site.data_dir = process, data_dir
            site.workers = psutil.Process(process.pid).children
            yield site
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def submeter(*arguments, stdin=b"", **environment):
    """Runs the CLI. Returns its status and all that it printed."""
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "submeter", *map(str, arguments)],
        env=os.environ | environment,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    printed, _ = await process.communicate(stdin)
    return process.returncode, printed.decode()
