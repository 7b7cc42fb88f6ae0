"""`submeter limits` and `submeter bill`."""

import sys
from decimal import Decimal
from typing import Annotated, Literal

import typer

from submeter.cli.account import Tenant, own_tenant
from submeter.cli.client import Client
from submeter.cli.output import AsJson, print_json, print_rows

group = typer.Typer(help="How many dedicated units tenants may hold.")
Note = Annotated[str | None, typer.Option(help="For the tenant.")]
_REQUEST = ["name", "tenant", "limit", "units", "state", "reason", "note"]


@group.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        print_rows(
            Client(context).call("GET", "admin", "limits")["data"], ["tenant", "limit", "units", "used"], as_json
        )


@group.command()
def request(
    context: typer.Context,
    limit: str,
    units: Annotated[int, typer.Argument(help="What the limit should become.")],
    reason: Annotated[str | None, typer.Option(help="For the operator.")] = None,
    tenant: Annotated[str | None, typer.Option(help="By default, the key's own.")] = None,
) -> None:
    """Ask the operator for a higher limit."""
    client, body = Client(context), {"limit": limit, "units": units, "reason": reason}
    tenant = tenant or own_tenant(client)
    print_rows([client.call("POST", "admin", "tenants", tenant, "limit-requests", body=body)], _REQUEST)


@group.command()
def requests(context: typer.Context, as_json: AsJson = False) -> None:
    """List the requests."""
    print_rows(Client(context).call("GET", "admin", "limit-requests")["data"], _REQUEST, as_json)


@group.command()
def approve(context: typer.Context, name: str, note: Note = None) -> None:
    """Grant a request."""
    print_rows(
        [Client(context).call("POST", "admin", "limit-requests", name, "approve", body={"note": note})], _REQUEST
    )


@group.command()
def decline(context: typer.Context, name: str, note: Note = None) -> None:
    """Refuse a request."""
    print_rows(
        [Client(context).call("POST", "admin", "limit-requests", name, "decline", body={"note": note})], _REQUEST
    )


def bill(
    context: typer.Context,
    tenant: Tenant = None,
    month: Annotated[str | None, typer.Option(metavar="YYYY-MM", help="By default, this one.")] = None,
    format: Literal["table", "csv", "json"] = "table",
) -> None:
    """Show what a month came to, by tenant, cluster and endpoint."""
    client = Client(context)
    if format == "csv":
        with client.open("GET", "admin", "bill", month=month, tenant=tenant, format=format) as response:
            sys.stdout.buffer.write(response.read())
        return
    made = client.call("GET", "admin", "bill", month=month, tenant=tenant)
    if format == "json":
        print_json(made)
        return
    rows = [
        line | {name: f"{round(Decimal(line[name]), 8).normalize():f}" for name in ("quantity", "amount")}
        for line in made["data"]
    ]
    print_rows(rows, ["tenant", "cluster", "endpoint", "item", "units", "quantity", "unit", "price", "amount"])
    print()
    for name, total in [*(made["tenants"].items() if len(made["tenants"]) > 1 else ()), (made["month"], made["total"])]:
        print(f"Total for {name}: {Decimal(total):,.2f}")
