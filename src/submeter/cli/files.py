"""`submeter files`."""

import contextlib
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from submeter.cli.client import Client
from submeter.cli.output import AsJson, print_rows, replacing

group = typer.Typer(help="Your tenant's files.", no_args_is_help=True)
Output = Annotated[Path | None, typer.Option("--output", "-o", help="By default, it is printed.")]


@group.command()
def upload(
    context: typer.Context,
    file: Path,
    purpose: Annotated[str, typer.Option(help="dataset, batch or fine-tune.")] = "dataset",
) -> None:
    """Upload a file, and print its id."""
    print(send(Client(context), file, purpose)["id"])


@group.command("list")
def list_all(context: typer.Context, purpose: str | None = None, as_json: AsJson = False) -> None:
    """List the files."""
    files = Client(context).call("GET", "v1", "files", purpose=purpose)["data"]
    print_rows(files, ["id", "filename", "purpose", "bytes", "created_at"], as_json)


@group.command()
def bucket(
    context: typer.Context,
    folder: Annotated[str | None, typer.Argument(help="A URL. By default, your tenant's prefix.")] = None,
    as_json: AsJson = False,
) -> None:
    """List what your tenant has in the operator's bucket of training files."""
    client, urls, more = Client(context), list[str](), True
    while more:
        page = client.call("GET", "v1", "files", "bucket", folder=folder, after=urls[-1] if urls else None)
        urls, more = urls + [entry["id"] for entry in page["data"]], page["has_more"]
    if not urls:
        print(f"There is nothing under {folder or page['prefix']}.", file=sys.stderr)
    print_rows([{"url": url} for url in urls], ["url"], as_json)


@group.command()
def download(context: typer.Context, file_id: str, output: Output = None) -> None:
    """Fetch a file."""
    fetch(Client(context), file_id, output)


@group.command()
def delete(context: typer.Context, file_id: str) -> None:
    """Delete a file."""
    Client(context).call("DELETE", "v1", "files", file_id)
    print(f"Deleted {file_id}.")


def send(client: Client, path: Path, purpose: str, name: str | None = None) -> Any:
    file = client.upload("v1/files", {"purpose": purpose}, {"file": path}, name)
    for note in file.get("dataset", {}).get("notes", ()):
        print(f"{path.name}: {note}", file=sys.stderr)
    return file


def fetch(client: Client, file_id: str, output: Path | None) -> None:
    save(client.open("GET", "v1", "files", file_id, "content"), output)


def save(response: Any, output: Path | None) -> None:
    with response, replacing(output) if output else contextlib.nullcontext(sys.stdout.buffer) as file:
        shutil.copyfileobj(response, file)
        if response.length:
            raise ConnectionError("The download broke off. Try again.")
