"""The `submeter` command: translation only."""

import pkgutil
import sys

import typer

from submeter.cli.client import Options
from submeter.cli.deferred import deferring
from submeter.core.errors import SubmeterError

_USE = {
    "chat": "account:chat",
    "embed": "embed:embed",
    "prompt": "prompt:prompt",
    "tune": "tune:tune",
    "quota": "account:quota",
    "usage": "account:usage",
    "bill": "capacity:bill",
    "files": "files:group",
    "batch": "batch:group",
    "jobs": "tune:group",
    "custom-models": "custom_models:group",
}
_OPERATE = {
    "serve": "serve:serve",
    "apply": "config:apply",
    "audit": "audit:audit",
    "backup": "backup:backup",
    "restore": "backup:restore",
    "bench": "bench:bench",
    "simulate": "simulate:simulate",
    "tenants": "records:tenants",
    "shapes": "records:shapes",
    "models": "records:models",
    "clusters": "records:clusters",
    "endpoints": "records:endpoints",
    "keys": "records:keys",
    "limits": "capacity:group",
    "cache": "cache:group",
}


def build() -> typer.Typer:
    places, panels = _USE | _OPERATE, dict.fromkeys(_USE, "Use") | dict.fromkeys(_OPERATE, "Operate")
    return typer.Typer(
        cls=deferring(lambda name: pkgutil.resolve_name(f"{__name__}.{places[name]}"), panels),
        help="Serve language models to many teams.",
        callback=Options.remember,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )


def main() -> None:
    try:
        build()(prog_name="submeter")
    except SubmeterError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
