"""`submeter serve`. The server is imported only here, and late, so that other commands start quickly."""

from pathlib import Path
from typing import Annotated

import typer

from submeter.cli.client import DatabaseUrl, DataDir, FilesUrl
from submeter.cli.config import absolute_source, read_config
from submeter.core.errors import InvalidRequest
from submeter.settings import Settings


def serve(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option(help="A config file to apply at the start.")] = None,
    data_dir: DataDir = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    model: Annotated[str | None, typer.Option(help="The starter's model: a hub id or a folder.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=256, help="Gateway processes on this machine.")] = None,
    database_url: DatabaseUrl = None,
    files_url: FilesUrl = None,
    ray_address: Annotated[str | None, typer.Option(help="HOST:PORT of Ray's head. Also SUBMETER_RAY_ADDRESS.")] = None,
) -> None:
    """Run the server. With no config, an empty data folder gets a chat endpoint, an embedding one and a tenant."""
    if config and model:
        raise InvalidRequest("--model sets up the starter. With --config, name the model in the file.")
    from submeter.cli.foreground import run

    where = {"database_url": database_url, "files_url": files_url, "ray_address": ray_address}
    settings = Settings.read(data_dir or context.obj.data_dir, workers=workers, **where)
    run(settings, host, port, read_config(config) if config else None, model and absolute_source(model, Path.cwd()))
