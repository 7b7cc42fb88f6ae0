"""`submeter audit`."""

import json
from typing import Annotated, Any

import typer

from submeter.cli.account import Tenant
from submeter.cli.client import Client
from submeter.cli.output import AsJson, print_json, print_rows

_PAGE = 1000
_SHOWN_CHARACTERS = 60


def audit(
    context: typer.Context,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=1, help="How many changes to show.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first."""
    client, more = Client(context), True
    rows: list[dict[str, Any]] = []
    while more and len(rows) < limit:
        after = rows[-1]["id"] if rows else None
        page = client.call("GET", "admin", "audit", tenant=tenant, limit=min(limit - len(rows), _PAGE), after=after)
        rows, more = rows + page["data"], page["has_more"]
    if as_json:
        return print_json(rows)
    shown = [row | {"made_at": row["at"], "fields": _changes(row)} for row in rows]
    return print_rows(shown, ["made_at", "actor", "action", "kind", "name", "tenant", "fields"])


def _changes(row: dict[str, Any]) -> dict[str, str]:
    first = 0 if row["action"] == "update" else 1
    fields = {name: pair[first:] for name, pair in row["fields"].items() if name != "name"}
    return {name: " -> ".join(map(_brief, values)) for name, values in fields.items()}


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
