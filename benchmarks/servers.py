"""Starts the servers under test on loopback, and stops them."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from submeter.loadtest.client import Client, Target


@dataclass
class Server:
    name: str
    url: str
    process: subprocess.Popen
    key: str = "none"
    tenant_keys: dict[str, str] = field(default_factory=dict)
    folder: str | None = None

    def call(self, path, body=None, key=None, method=None):
        headers = {"Authorization": f"Bearer {key or self.key}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)

    def client(self, tenant=None):
        return Client.open(Target(f"{self.url}/v1", "model", self.tenant_keys.get(tenant, self.key)))

    def megabytes(self):
        """Resident memory of the server, and of each of its workers."""
        process = psutil.Process(self.process.pid)
        return [round(each.memory_info().rss / 1e6) for each in [process, *process.children()]]


@contextlib.contextmanager
def launch(name, command, ready, environment=None, core=None, key="none"):
    """`{port}` in the command stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pinned = [] if core is None else ["taskset", "-c", str(core)]
    arguments = pinned + [str(part).replace("{port}", str(port)) for part in command]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | (environment or {}))
        try:
            server = Server(name, f"http://127.0.0.1:{port}", process, key)
            deadline = time.monotonic() + 900
            while not _answers(server, ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{name} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            process.wait()


def _answers(server, path):
    try:
        server.call(path)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def submeter(model, weights=None, core=None, endpoint=None, more=None, options=()):
    """One model behind the shared endpoint `model`. Tenants have an allowance, so every request is reserved."""
    weights = weights or {"team": 1}
    config = {
        "models": [{"name": "model", **model}],
        "clusters": [{"name": "model", "model": "model"}],
        "endpoints": [{"name": "model", "cluster": "model", "shared": True, **(endpoint or {})}],
        "tenants": [
            {
                "name": name,
                "weight": weight,
                "daily_tokens": 10**12,
                "requests_per_minute": 10**8,
                "limits": {"units": 100},
            }
            for name, weight in weights.items()
        ],
    }
    for section, entries in (more or {}).items():
        config[section] = config.get(section, []) + entries
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "submeter", "serve", "--port", "{port}", "--data-dir", folder]
        command += ["--config", f"{folder}/config.yaml", *options]
        admin = secrets.token_hex(16)
        with launch("Submeter", command, "/ready", {"SUBMETER_ADMIN_KEY": admin}, core, admin) as server:
            keys = {name: server.call(f"/admin/tenants/{name}/keys", {"role": "user"})["key"] for name in weights}
            server.tenant_keys, server.key = keys | {"operator": admin}, keys[next(iter(weights))]
            yield server


def llama_cpp(program, gguf, slots, slot_tokens, flash_attention, more=()):
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", "{port}", "-t", len(os.sched_getaffinity(0))]
    command += ["-np", slots, "-c", slots * slot_tokens, "-fa", flash_attention, "--cache-ram", 0, "--no-cache-prompt"]
    return launch(f"llama.cpp, flash attention {flash_attention}", [*command, *more], "/health")


def openvino(python, gguf):
    return launch("OpenVINO GenAI", [python, Path(__file__).with_name("openvino_server.py"), gguf, "{port}"], "/health")


def remote(upstream):
    return {"engine": "remote", "url": f"{upstream.url}/v1", "source": "model", "hosting": {}}


def instant_upstream(core):
    return launch("upstream", [sys.executable, "-m", "benchmarks.instant", "{port}"], "/v1/models", core=core)


@contextlib.contextmanager
def litellm(program, upstream, core, cache=False):
    """At its fastest: a master key, and no database, budgets or ledger."""
    key = "sk-" + secrets.token_hex(16)
    target = {"model": "openai/model", "api_base": f"{upstream.url}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "model", "litellm_params": target}],
        "general_settings": {"master_key": key},
        "litellm_settings": {"telemetry": False}
        | ({"cache": True, "cache_params": {"type": "local"}} if cache else {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(config))
        command = [program, "--config", f"{folder}/config.yaml", "--host", "127.0.0.1", "--port", "{port}"]
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
        with launch("LiteLLM", [*command, "--telemetry", "False"], "/health/liveliness", quiet, core, key) as server:
            yield server
