"""Run it under scripts/isolated.sh. `--schemathesis` is that program's path."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path

from aiohttp.test_utils import RawTestServer

from submeter.core.worker import ADAPTER_FILES
from tests.control.test_tuning import QUICK, reaches, start
from tests.fuzz.relay import IMPORTS, PATIENCE_S, Relay
from tests.support.batches import line, submit
from tests.support.models import tiny_model
from tests.support.scripts import lengths, thinks_and_calls
from tests.support.services import Postgres, require_isolation
from tests.support.site import HELLO, as_command, config_for, remote, with_embedder
from tests.support.upstream import Upstream

PHASES = ("stateful", "coverage,fuzzing")
"""In this order, since the others use up the limits under which things can be made."""
STATEFUL_S = 60
"""Left to itself, that phase ends after some twenty scenarios."""


async def furnish(site, model):
    """Something for each kind of id to name. What is called `spare` is there to be changed and deleted."""
    team = await site.tenant("team", "manager", daily_tokens=2**31, requests_per_minute=10**6, limits={"units": 10})
    await site.tenant("spare")
    await site.key("spare", name="spare")
    await site.operator.ok("POST", "/admin/shapes", {"name": "spare"})
    await site.operator.ok("POST", "/admin/models", {"name": "spare", **model})
    for name in ("team", "spare"):
        await team.ok("POST", "/admin/clusters", {"name": name, "model": "base"})
    await team.ok("POST", "/admin/endpoints", {"name": "spare", "cluster": "team"})
    batch, talk = await submit(team, [line(1)]), (await team.ok("POST", "/v1/conversations", {"items": HELLO}))["id"]
    response = (await team.ok("POST", "/v1/responses", {"model": "chat", "input": "Hello"}))["id"]
    asked = await team.ok("POST", "/admin/tenants/team/limit-requests", {"limit": "units", "units": 11})
    return team, {
        **dict.fromkeys(("tenants", "keys", "shapes", "models", "clusters", "endpoints"), "spare"),
        **dict.fromkeys(("files", "input_file_id"), batch.input_file_id),
        **dict.fromkeys(("conversations", "conversation"), talk),
        **dict.fromkeys(("responses", "previous_response_id"), response),
        "model": "chat",
        "tenant": "team",
        "cluster": "team",
        "shape": "default",
        "batches": batch.id,
        "items": (await team.ok("GET", f"/v1/conversations/{talk}/items"))["first_id"],
        "replicas": (await site.operator.ok("GET", "/admin/replicas"))["data"][0]["id"],
        "limit-requests": asked["name"],
        "query": "PROMPT '{a}' GIVEN a = 1",
        "dataset_file_id": None,
    }


async def tune(site, team, folder):
    """A real job that has ended, and its model's files. Later jobs wait for a machine, and so cost no time."""
    tiny_model(folder)
    await site.operator.ok("POST", "/admin/models", {"name": "tunable", "source": str(folder)})
    job = await reaches(team, await start(team, model="tunable", hyperparameters=QUICK), "succeeded")
    await site.operator.ok("POST", "/admin/shapes", {"name": "vast", "cpus": 1000, "limit": "units"})
    await site.operator.ok("PATCH", "/admin/models/tunable", {"fine_tuning": {"shape": "vast"}})
    await team.ok("POST", "/admin/clusters", {"name": "gym", "model": "tunable", "type": "fine_tuning"})
    files = []
    for name in ADAPTER_FILES:
        async with team.open("GET", f"{IMPORTS}/{job['fine_tuned_model']}/files/{name}") as response:
            files.append(await response.read())
    return files, {"jobs": job["id"], "custom-models": job["fine_tuned_model"], "training_file": job["training_file"]}


def with_links(document):
    """From each route that makes something to all the routes under its name, for the stateful phase."""
    for path, methods in document["paths"].items():
        links = {
            operation["operationId"]: {
                "operationId": operation["operationId"],
                "parameters": {name: f"$request.path.{name}" for name in re.findall(r"\{(\w+)\}", path)}
                | {under[1]: "$response.body#/id"},
            }
            for other, operations in document["paths"].items()
            if (under := re.match(rf"{re.escape(path)}/\{{(\w+)\}}", other))
            for operation in operations.values()
        }
        if links and "post" in methods:
            methods["post"]["responses"]["200"]["links"] = links
    return document


async def main(folder, options, more):
    async with Upstream().running() as upstream:
        upstream.script = lambda body: (lengths if "input" in body else thinks_and_calls)(body)
        config = config_for(
            model := remote(upstream), cache={"mode": "standard", "conversational": True}, keywords="ab"
        )
        async with as_command(folder, with_embedder(config, model)) as site:
            team, names = await furnish(await site.ready(), model)
            adapter, tuned = await tune(site, team, folder / "tiny")
            keys = {"user": (await site.key("team")).key, "manager": team.key, "operator": site.operator.key}
            document = await site.stranger.ok("GET", "/openapi.json")
            (folder / "openapi.json").write_text(json.dumps(with_links(document)))
            (folder / "schemathesis.toml").write_text("phases.stateful.inference.algorithms = []")
            fixed = {name: model[name] for name in ("engine", "url", "source")}
            relay = Relay(site, keys, document["paths"], names | tuned, fixed, adapter, random.Random(options.seed))
            async with RawTestServer(relay.answer) as server:
                command = [options.schemathesis, "run", "openapi.json", "--url", str(server.make_url(""))]
                command += ["--checks=not_a_server_error", "--suppress-health-check=all", "--warnings=off"]
                command += ["--max-examples=60", f"--request-timeout={4 * PATIENCE_S}", f"--seed={options.seed}", *more]
                for phases in [options.phases] if options.phases else PHASES:
                    own = [f"--phases={phases}", *[f"--max-time={STATEFUL_S}"] * (phases == "stateful")]
                    await (await asyncio.create_subprocess_exec(*command, *own, cwd=folder)).wait()
    logged = [each for each in (folder / "log").read_text().splitlines() if "Traceback" in each]
    print(f"Answers: {dict(relay.statuses)}\nOperations that were served: {len(relay.served)}")
    print(f"Requests served along links: {relay.followed}")
    print(*(f"{fault}\n  {sent}" for fault, sent in relay.faults.items()), *logged, sep="\n")
    return bool(relay.faults or logged or not relay.served)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to schemathesis.")
    parser.add_argument("--schemathesis", default="schemathesis")
    parser.add_argument("--phases", help="Only these of schemathesis's phases.")
    parser.add_argument("--postgresql", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options, more = parser.parse_known_args()
    require_isolation()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if options.postgresql:
            os.environ["SUBMETER_DATABASE_URL"] = stack.enter_context(Postgres()).fresh()
        sys.exit(asyncio.run(main(Path(folder), options, more)))
