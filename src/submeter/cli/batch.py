"""`submeter batch`."""

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from submeter.cli.client import Client
from submeter.cli.files import Output, fetch, send
from submeter.cli.output import AsJson, print_rows, progress
from submeter.core.errors import SubmeterError
from submeter.core.outputs import check_writable

group = typer.Typer(help="Requests that run when there is spare capacity.", no_args_is_help=True)
_ENDED = ("completed", "failed", "expired", "cancelled")


@group.command()
def submit(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="JSONL in OpenAI's batch format.")],
    window: Literal["24h", "168h"] = "24h",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Wait, and save the answers here.")] = None,
) -> None:
    """Upload a file, start a batch on it, and print the batch's id."""
    if output:
        check_writable(output)
    client = Client(context)
    order = {"endpoint": _url(file), "completion_window": window, "input_file_id": send(client, file, "batch")["id"]}
    try:
        batch = client.call("POST", "v1", "batches", body=order)
    finally:  # The batch has its own copy.
        client.call("DELETE", "v1", "files", order["input_file_id"])
    _check(batch)
    print(batch["id"], flush=True)
    if "warning" in batch:
        print(batch["warning"], file=sys.stderr)
    if output:
        _save(client, wait_for(client, batch["id"]), output)


@group.command("list")
def list_all(context: typer.Context, as_json: AsJson = False) -> None:
    """List the latest hundred."""
    _print(Client(context).call("GET", "v1", "batches", limit=100)["data"], as_json)


@group.command()
def watch(context: typer.Context, batch_id: str, as_json: AsJson = False) -> None:
    """Show a batch's progress until it ends."""
    _print([wait_for(Client(context), batch_id)], as_json)


@group.command()
def download(context: typer.Context, batch_id: str, output: Output = None) -> None:
    """Fetch the answers, once there are all. Failed lines go beside them, into NAME.errors.jsonl."""
    client = Client(context)
    _save(client, wait_for(client, batch_id), output)


@group.command()
def cancel(context: typer.Context, batch_id: str) -> None:
    """Stop a batch. What was answered can still be downloaded."""
    _print([Client(context).call("POST", "v1", "batches", batch_id, "cancel")], False)


def wait_for(client: Client, batch_id: str) -> Any:
    """It pauses for a tenth of the time so far, so that it is never much later than the batch."""
    batch, said, began = client.call("GET", "v1", "batches", batch_id), None, time.monotonic()
    with progress(batch_id, batch["request_counts"]["total"]) as show:
        while batch["status"] not in _ENDED:
            show(batch["request_counts"]["completed"] + batch["request_counts"]["failed"])
            if batch.get("reason", said) != said:
                print(said := batch["reason"], file=sys.stderr)
            time.sleep(min(0.03 + (time.monotonic() - began) / 10, 1))
            batch = client.call("GET", "v1", "batches", batch_id)
    _check(batch)
    return batch


def _url(path: Path) -> str:
    """That of the first line. If it has none, the server will say what is wrong."""
    from submeter.core.requests import ROUTES
    from submeter.tables import read_lines

    with contextlib.suppress(ValueError, LookupError, TypeError, StopIteration, RecursionError):
        if (url := json.loads(next(read_lines(path))[1])["url"]) in ROUTES:
            return str(url)
    return "/v1/chat/completions"


def _check(batch: Any) -> None:
    if batch["status"] == "failed":
        raise SubmeterError("\n".join(error["message"] for error in batch["errors"]["data"]))


def _save(client: Client, batch: Any, output: Path | None) -> None:
    counts = batch["request_counts"]
    errors = output and output.with_suffix(".errors.jsonl")
    if output and errors:  # What an earlier run left must not pass for this one's.
        errors.unlink(missing_ok=True)
        if "output_file_id" not in batch:
            output.write_bytes(b"")
    if "output_file_id" in batch:
        fetch(client, batch["output_file_id"], output)
    if "error_file_id" in batch:
        fetch(client, batch["error_file_id"], errors)
        raise SubmeterError(f"{counts['failed']:,} of {counts['total']:,} lines failed. See {errors or 'above'}.")


def _print(batches: list[Any], as_json: bool) -> None:
    rows = batches if as_json else [batch | batch["request_counts"] for batch in batches]
    print_rows(rows, ["id", "status", "total", "completed", "failed", "created_at", "reason"], as_json)
