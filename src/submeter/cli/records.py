"""`submeter tenants`, `shapes`, `models`, `clusters`, `endpoints` and `keys`."""

import typer

from submeter.cli.account import Whose
from submeter.cli.client import Client
from submeter.cli.deferred import Command, deferring
from submeter.cli.output import AsJson, print_json, print_rows

_COMPARED = ["kind", "architecture", "parameters", "context_tokens", "license"]
_IF_ANY = ["custom_model", "prices", "deprecated", "successor"]


def _group(noun: str, about: str, fields: list[str], *more_verbs: str) -> typer.Typer:
    def load(verb: str) -> Command:
        from submeter.cli.writing import record_command

        return record_command(noun, columns, verb)

    columns = ["name", *fields]
    group = typer.Typer(help=about, cls=deferring(load, dict.fromkeys(["create", "update", *more_verbs])))

    @group.callback(invoke_without_command=True)
    def default(context: typer.Context, as_json: AsJson = False) -> None:
        if context.invoked_subcommand:
            return
        if noun == "models":  # Any key may compare the models that it can call.
            rows = Client(context).call("GET", "v1", "models")["data"]
            extras = [name for name in _IF_ANY if any(row.get(name) for row in rows)]
            print_rows(rows, ["id", "model", *_COMPARED, "state", *extras], as_json)
        else:
            list_all(context, as_json)

    @group.command("list", help=f"List the {noun}.")
    def list_all(context: typer.Context, as_json: AsJson = False) -> None:
        print_rows(Client(context).call("GET", "admin", noun)["data"], columns, as_json)

    @group.command(help="Print every field of one.")
    def show(context: typer.Context, name: str, tenant: Whose = None) -> None:
        print_json(Client(context).call("GET", "admin", noun, name, tenant=tenant))

    @group.command(help="Delete one.")
    def delete(context: typer.Context, name: str, tenant: Whose = None) -> None:
        Client(context).call("DELETE", "admin", noun, name, tenant=tenant)
        print(f"Deleted {name}.")

    return group


def _keys() -> typer.Typer:
    def load(_: str) -> Command:
        from submeter.cli.writing import key_command

        return key_command()

    group = typer.Typer(help="Tenants' API keys.", cls=deferring(load, {"create": None}), no_args_is_help=True)

    @group.command("list", help="List a tenant's keys.")
    def list_all(context: typer.Context, tenant: str, as_json: AsJson = False) -> None:
        keys = Client(context).call("GET", "admin", "tenants", tenant, "keys")["data"]
        print_rows(keys, ["name", "role", "created_at", "expires_at"], as_json)

    @group.command(help="Revoke a key.")
    def delete(context: typer.Context, tenant: str, name: str) -> None:
        Client(context).call("DELETE", "admin", "tenants", tenant, "keys", name)
        print(f"Revoked {name}.")

    return group


tenants = _group(
    "tenants",
    "Teams. None sees another's keys or data.",
    ["daily_tokens", "timezone", "weight", "requests_per_minute", "limits"],
)
shapes = _group(
    "shapes",
    "What one dedicated unit is, and costs.",
    ["cpus", "gpus", "memory_gb", "limit", "multiplier", "price_per_hour"],
)
models = _group("models", "Base models.", ["engine", *_COMPARED, "source"])
clusters = _group(
    "clusters",
    "Capacity for one base model.",
    ["tenant", "type", "model", "replicas", "throughput", "state", "reason"],
    "estimate",
)
endpoints = _group(
    "endpoints", "The names that clients put in `model`.", ["tenant", "cluster", "model", "shared", "async"]
)
keys = _keys()
