"""`submeter chat`, `quota` and `usage`."""

import json
import sys
from typing import Annotated

import typer

from submeter.cli.client import Client
from submeter.cli.output import AsJson, print_rows, printable
from submeter.core.errors import SubmeterError

Tenant = Annotated[str | None, typer.Argument(help="By default, the key's own; for the operator, all.")]
Whose = Annotated[str | None, typer.Option(help="Whose it is, where several tenants use the name.")]
Date = Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="Inclusive, in each tenant's own time zone.")]


def chat(
    context: typer.Context,
    message: Annotated[str, typer.Argument(help="What to ask, or - for standard input.")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="By default, the first endpoint.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always picks the likeliest token.")] = None,
) -> None:
    """Ask a model one question."""
    client = Client(context)
    body = {
        "model": model or first_endpoint(client, "chat"),
        "messages": [{"role": "user", "content": sys.stdin.read() if message == "-" else message}],
        "max_tokens": max_tokens,
        "temperature": temperature,
        "stream": True,
    }
    ending = None
    with client.open("POST", "v1", "chat", "completions", body=body) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "error" in event:
                raise SubmeterError(event["error"]["message"])
            print(printable(event["choices"][0]["delta"].get("content", "")), end="", flush=True)
            ending = event["choices"][0].get("finish_reason") or ending
    print()
    if ending is None:  # The standard library takes a broken stream for one that has ended.
        raise SubmeterError("The server stopped before the reply was whole. Try again.")
    if ending == "content_filter":
        print("The reply was cut before a word that this endpoint blocks.", file=sys.stderr)
    if ending == "length" and max_tokens is None:
        print("The reply was cut at the endpoint's default length. --max-tokens allows more.", file=sys.stderr)


def first_endpoint(client: Client, kind: str) -> str:
    for endpoint in client.call("GET", "v1", "models")["data"]:
        if endpoint["kind"] == kind:
            return str(endpoint["id"])
    raise SubmeterError(f"This key can call no {kind} endpoint. Ask the operator for one.")


def own_tenant(client: Client) -> str:
    if (tenant := str(client.call("GET", "v1", "quota")["tenant"])) == "operator":
        raise SubmeterError("This is the operator's key. Name the tenant that you mean.")
    return tenant


def quota(context: typer.Context, tenant: Tenant = None, as_json: AsJson = False) -> None:
    """Show what is left of today's allowance."""
    client = Client(context)
    rows = [client.call("GET", "admin", "tenants", tenant, "quota") if tenant else client.call("GET", "v1", "quota")]
    if rows[0]["tenant"] == "operator":
        names = [record["name"] for record in client.call("GET", "admin", "tenants")["data"]]
        rows = [client.call("GET", "admin", "tenants", name, "quota") for name in names]
    print_rows(rows, ["tenant", "limit", "used", "reserved", "remaining", "resets_at"], as_json)


def usage(
    context: typer.Context, tenant: Tenant = None, since: Date = None, until: Date = None, as_json: AsJson = False
) -> None:
    """Show requests and tokens by day and endpoint, by default for the last 30 days."""
    rows = Client(context).call("GET", "admin", "usage", tenant=tenant, since=since, until=until)["data"]
    columns = ["day", "tenant", "endpoint", "requests", "prompt_tokens", "completion_tokens"]
    cached = any(row["cache_hit_rate"] is not None for row in rows)
    print_rows(rows, columns + ["cache_hit_rate", "tokens_saved"] * cached, as_json)
