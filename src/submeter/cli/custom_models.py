"""`submeter custom-models`."""

from pathlib import Path
from typing import Annotated

import typer

from submeter.cli.account import Whose
from submeter.cli.client import Client
from submeter.cli.files import save
from submeter.cli.output import AsJson, print_rows
from submeter.cli.tune import BaseModel, Suffix, first_base
from submeter.core.worker import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS

group = typer.Typer(help="Fine-tuned and imported adapters.", no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(help="Of PEFT's adapter_config.json and adapter_model.safetensors.")]


@group.command("list")
def list_all(context: typer.Context, as_json: AsJson = False) -> None:
    """List them, with how they did on the examples that were held out."""
    models = Client(context).call("GET", "v1", "custom-models")["data"]
    for model in () if as_json else models:
        metrics = model["metrics"]
        model |= (
            {"loss": round(metrics["valid_loss"], 4), "token_accuracy": round(metrics["valid_mean_token_accuracy"], 4)}
            if metrics
            else {}
        )
    print_rows(models, ["name", "tenant", "base_model", "base_version", "method", "loss", "token_accuracy"], as_json)


@group.command("import")
def import_one(context: typer.Context, folder: Folder, model: BaseModel = None, suffix: Suffix = "custom") -> None:
    """Add an adapter that was trained elsewhere, and print its name."""
    client, files = Client(context), {"config": folder / ADAPTER_CONFIG, "weights": folder / ADAPTER_WEIGHTS}
    print(client.upload("v1/custom-models", {"model": model or first_base(client), "suffix": suffix}, files)["name"])


@group.command()
def export(context: typer.Context, name: str, folder: Folder, tenant: Whose = None) -> None:
    """Write one's files, which PEFT loads as they are."""
    for part in ADAPTER_FILES:
        response = Client(context).open("GET", "v1", "custom-models", name, "files", part, tenant=tenant)
        folder.mkdir(parents=True, exist_ok=True)
        save(response, folder / part)


@group.command()
def delete(context: typer.Context, name: str, tenant: Whose = None) -> None:
    """Delete one that no endpoint serves."""
    Client(context).call("DELETE", "v1", "custom-models", name, tenant=tenant)
    print(f"Deleted {name}.")
