"""Reads a config file, and `submeter apply`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from submeter.cli.client import Client
from submeter.core.documents import MAX_BYTES, read_sections
from submeter.core.errors import InvalidRequest

_SIGNS = {"create": "+", "update": "~", "delete": "-"}


def read_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        config = read_sections(file.read(MAX_BYTES + 1), str(path))
    for model in config["models"] if isinstance(config.get("models"), list) else ():
        if isinstance(model, dict) and isinstance(model.get("source"), str) and model.get("engine") != "remote":
            model["source"] = absolute_source(model["source"], path.parent)
    return config


def absolute_source(source: str, base: Path) -> str:
    """A source that is written as a path, or is a model's folder, is one. Anything else is a hub id."""
    folder = base / os.path.expanduser(source)  # noqa: PTH111 (pathlib's raises for an unknown user)
    return str(folder.resolve()) if source.startswith((".", "~")) or (folder / "config.json").exists() else source


def apply(
    context: typer.Context,
    file: Annotated[Path, typer.Option("--file", "-f", help="The config file.")],
    prune: Annotated[bool, typer.Option("--prune", help="Also delete what the file does not name.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the difference.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Apply a config file to a running server, showing the difference first."""
    client, config = Client(context), read_config(file)
    changes = client.call("POST", "admin", "apply", body=config, prune=prune, dry_run=True)["data"]
    for change in changes:
        print(_SIGNS[change["action"]], change["kind"], "/".join(filter(None, [change["tenant"], change["name"]])))
        for name, (old, new) in change["fields"].items():
            if name != "name":
                print(f"    {name}: " + f"{json.dumps(old)} -> " * (change["action"] == "update") + json.dumps(new))
    if not dry_run:
        if changes and not yes and sys.stdin.isatty():
            typer.confirm("Apply?", abort=True)
        elif not yes and any(change["action"] == "delete" for change in changes):
            raise InvalidRequest("Not applied: this would delete records. Add --yes.")
        client.call("POST", "admin", "apply", body=config, prune=prune)
    print("Nothing to change." if not changes else "Not applied: this was a dry run." if dry_run else "Applied.")
