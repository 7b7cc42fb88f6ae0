"""The server as a foreground process: its socket and its greeting."""

import asyncio
import gc
import json
import socket
from typing import Any

from submeter import app
from submeter.api.services import Services
from submeter.cli.process import run_until_signalled
from submeter.cli.siblings import siblings
from submeter.control.starter import ENDPOINT, starter_key
from submeter.core.errors import Conflict
from submeter.core.records import Cluster, Endpoint, digest
from submeter.core.status import State
from submeter.settings import Settings


def run(settings: Settings, host: str, port: int, config: dict[str, Any] | None, model: str | None) -> None:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Conflict(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
    url = app.local_url(listener)

    async def main() -> None:
        async with (
            app.running(settings, config, model) as services,
            siblings(settings, listener) as dismiss,
            app.listening(services, listener),
        ):
            gc.freeze()  # What start-up built is never garbage, and need not be searched during requests.
            settings.url_file.write_text(url)
            try:
                await _greet(services, settings, url)
                await asyncio.Future()
            finally:
                dismiss()
                settings.url_file.unlink(missing_ok=True)

    with listener:
        run_until_signalled(settings, main())


async def _greet(services: Services, settings: Settings, url: str) -> None:
    def states() -> set[State]:
        return {services.status(cluster).state for cluster in services.catalog.all(Cluster)}

    print(f"Listening on {url}, with data in {settings.data_dir}", flush=True)
    while State.STARTING in states():
        await asyncio.sleep(0.1)
    if states() & {State.FAILED, State.WAITING}:
        print("A model is not running. `submeter clusters` gives the reason.", flush=True)
    kept = "SUBMETER_ADMIN_KEY" if settings.environment.get("SUBMETER_ADMIN_KEY", "").strip() else settings.key_file
    print(f"\n  Console       {url}\n  API           {url}/v1\n  Operator key  in {kept}", flush=True)
    key = starter_key(settings.operator_key())
    if services.catalog.key_with(digest(key)) and services.catalog.find(Endpoint, ENDPOINT):
        body = json.dumps({"model": ENDPOINT, "messages": [{"role": "user", "content": "Name three rivers."}]})
        print(
            f"  Tenant key    {key}\n\n"
            f"curl {url}/v1/chat/completions -H 'Authorization: Bearer {key}' "
            f"-H 'Content-Type: application/json' -d '{body}'\n",
            flush=True,
        )
