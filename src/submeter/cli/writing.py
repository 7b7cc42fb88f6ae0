"""The commands that write a record. Their options are the fields of its spec, so only they load the specs."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from submeter.cli.client import Client
from submeter.cli.config import absolute_source
from submeter.cli.deferred import Command
from submeter.cli.output import AsJson, print_json, print_rows
from submeter.core.documents import read_yaml
from submeter.core.records import KINDS
from submeter.core.specs import KeySpec, Spec

_MAPPINGS = {"cache", "limits", "groups", "prices", "hosting", "fine_tuning", "throughput", "command", "arguments"}
"""Options whose value is written as in the config file."""


def record_command(noun: str, columns: list[str], verb: str) -> Command:
    def show(record: dict[str, Any], given: dict[str, Any], as_json: bool) -> None:
        print_rows([record], dict.fromkeys([*columns, *given]), as_json)

    def create(context: typer.Context, name: str, as_json: AsJson = False, **fields: Any) -> None:
        """Add one."""
        body = {"name": name, **_given(fields)}
        show(Client(context).call("POST", "admin", noun, body=body), body, as_json)

    def update(context: typer.Context, name: str, as_json: AsJson = False, **fields: Any) -> None:
        """Change the fields that you give. The value null clears one."""
        body = _given(fields)
        show(Client(context).call("PATCH", "admin", noun, name, body=body), body, as_json)

    commands: dict[str, Callable[..., None]] = {"create": create, "update": update, "estimate": _estimate}
    return _with_options(KINDS[noun.removesuffix("s")].spec, commands[verb])


def key_command() -> Command:
    def create(
        context: typer.Context, tenant: str, name: Annotated[str | None, typer.Argument()] = None, **fields: Any
    ) -> None:
        """Print a new key. It is shown only this once."""
        body = _given({"name": name, **fields})
        print(Client(context).call("POST", "admin", "tenants", tenant, "keys", body=body)["key"])

    return _with_options(KeySpec, create)


def _estimate(context: typer.Context, as_json: AsJson = False, **fields: Any) -> None:
    """Show the units and the price of a cluster, without creating it."""
    cost = Client(context).call("POST", "admin", "estimate", body=_given(fields))
    for name in () if as_json else ("price_per_hour", "price_per_month"):
        cost[name] = " to ".join(dict.fromkeys(cost[name].values()))
    return print_json(cost) if as_json else print_rows([cost], cost)


def _with_options(spec: type[Spec], command: Callable[..., None]) -> Command:
    """Puts an option for each field in place of `**fields`. Values travel as text, and the server checks them."""
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for name, field in spec.model_fields.items():
        if name != "name":
            plain = not field.is_required() and field.default is not None and name not in _MAPPINGS
            usual = f" Default: {field.default}." * plain
            flag, word = field.annotation is bool, name.replace("_", "-")
            spelling = f"--{word}/--no-{word}" if flag else f"--{word}"
            option = typer.Option(spelling, help=f"{field.description}{usual}", metavar=None if flag else "VALUE")
            annotation: Any = Annotated[bool | None, option] if flag else Annotated[str | None, option]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(f"{name}_", kind, default=None, annotation=annotation))

    @functools.wraps(command)
    def with_options(**given: Any) -> Any:
        return command(**given)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_options


def _given(options: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name.removesuffix("_"): None if value == "null" else value
        for name, value in options.items()
        if value is not None
    }
    for name in fields.keys() & _MAPPINGS:
        fields[name] = fields[name] and read_yaml(fields[name], f"--{name}")
    if fields.get("source") and fields.get("engine") != "remote":
        fields["source"] = absolute_source(fields["source"], Path.cwd())
    return fields
