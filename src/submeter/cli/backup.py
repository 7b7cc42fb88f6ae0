"""`submeter backup` and `submeter restore`. They go to the database and the files, and not through a server."""

import os
import signal
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from submeter.cli.client import DatabaseUrl, DataDir, FilesUrl
from submeter.cli.output import replacing
from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.settings import Settings

if TYPE_CHECKING:
    from submeter.store.backup.archive import Manifest

_NAMED = 10


def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The archive to write, such as backup.zip.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    files_url: FilesUrl = None,
) -> None:
    """Save the database and the files as they are at one moment. The server may be running."""
    from submeter.store.backup.archive import is_backup
    from submeter.store.backup.saving import save

    settings = _prepare(context, data_dir, database_url, files_url)
    if file.is_file() and file.stat().st_size and not is_backup(file):
        raise InvalidRequest(f"{file} exists, and is not a backup. Name another file.")
    with replacing(file) as output, tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        os.fchmod(output.fileno(), 0o600)
        manifest = save(settings.database_url, settings.files_url, output, Path(scratch))
        output.flush()
        os.fsync(output.fileno())
    print(f"Wrote {file} ({file.stat().st_size / 2**20:,.1f} MB). {_describe(manifest)}")
    print("It holds tenants' data, unencrypted. It does not hold the operator's key.")
    if manifest.lost:
        raise SubmeterError(_losses(manifest))


def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="An archive that `submeter backup` wrote.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    files_url: FilesUrl = None,
) -> None:
    """Fill an empty installation from a backup. This also moves one from SQLite to PostgreSQL, or back."""
    from submeter.app import data_folder
    from submeter.store.backup import restoring

    settings = _prepare(context, data_dir, database_url, files_url)
    with data_folder(settings):
        scratch = settings.data_dir / "scratch" / "0"  # The server clears it as it starts.
        scratch.mkdir(0o700, parents=True, exist_ok=True)
        manifest = restoring.restore(file, settings.database_url, settings.files_url, scratch)
    print(f"Restored {file}. {_describe(manifest)}")
    if manifest.lost:
        print(_losses(manifest))
    print("Tenants' keys work as they did then, so revoke again any that were revoked since.")
    if not settings.key_file.exists():
        print(f"To keep the operator's key, set SUBMETER_ADMIN_KEY or copy the old admin.key to {settings.key_file}.")


def _prepare(
    context: typer.Context, data_dir: Path | None, database_url: str | None, files_url: str | None
) -> Settings:
    if context.obj.url:
        raise InvalidRequest("This does not work through --url. Give --data-dir, or --database-url and --files-url.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that half-made copies are removed.
    return Settings.read(data_dir or context.obj.data_dir, database_url=database_url, files_url=files_url)


def _describe(manifest: Manifest) -> str:
    rows = ", ".join(f"{name} {table.rows:,}" for name, table in manifest.tables.items() if table.rows)
    files = {path.partition("/")[0] for path in manifest.files if path.startswith("file-")}
    jobs = {path.split("/")[1] for path in manifest.files if not path.startswith("file-")}
    return (
        f"It is of {datetime.fromtimestamp(manifest.taken_at, UTC):%Y-%m-%d %H:%M:%S} UTC.\n"
        f"Rows: {rows or 'none'}.\n"
        f"Files and custom models: {len(files):,}. Unfinished fine-tuning jobs: {len(jobs):,}. "
        f"Together {sum(manifest.files.values()) / 2**20:,.1f} MB."
    )


def _losses(manifest: Manifest) -> str:
    names = ", ".join(manifest.lost[:_NAMED]) + ", ..." * (len(manifest.lost) > _NAMED)
    return f"The backup is whole but for {len(manifest.lost):,} that the file store had lost: {names}. Delete them."
