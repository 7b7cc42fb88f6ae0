"""`submeter prompt`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from submeter.cli.batch import wait_for
from submeter.cli.client import Client
from submeter.cli.files import send
from submeter.cli.output import AsJson, print_json, print_rows, progress
from submeter.core.errors import SubmeterError


def prompt(
    context: typer.Context,
    query: Annotated[str, typer.Argument(help="A PROMPT query, or - for standard input.")],
    dataset: Annotated[Path | None, typer.Option(help="A table for this query. With no GIVEN, every row runs.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it could cost.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=".csv, .jsonl or .parquet.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run templates on models over the rows of a table."""
    from submeter import tables
    from submeter.tables import results

    if output:
        tables.check_output(output)
    client, query = Client(context), sys.stdin.read() if query == "-" else query
    with _over(client, query, dataset) as whole:
        if dry_run:
            return _print_cost(client.call("POST", "v1", "prompt", body=whole | {"dry_run": True}), as_json)
        response = client.open("POST", "v1", "prompt", body=whole | {"stream": True})
    with response:
        rows = (
            _from_batch(client, json.load(response)["batch"]["id"]) if response.status == 202 else _received(response)
        )
    if as_json and not output:
        print_json(rows)
    elif output:
        flat = rows if output.suffix.lower() == ".jsonl" else list(map(results.flat, rows))
        tables.write_table(flat, results.columns(flat), output)
        print(f"Wrote {len(rows):,} rows to {output}.", file=sys.stderr)
    else:
        flat = list(map(results.flat, rows))
        print_rows(
            flat,
            [
                name
                for name in results.columns(flat)
                if name != "template" or any(row[name] != row["prompt"] for row in flat)
            ],
        )
    if failed := [row["error"] for row in rows if "error" in row]:
        raise SubmeterError(f"{len(failed):,} of {len(rows):,} rows failed. The first: {failed[0]}")
    return None


@contextlib.contextmanager
def _over(client: Client, query: str, dataset: Path | None) -> Iterator[dict[str, Any]]:
    """The file is on the server only until the query has its rows, under a name that hides no other dataset."""
    if dataset is None:
        yield {"query": query}
        return
    file = send(client, dataset, "dataset", f"{dataset.stem} (for one query){dataset.suffix}")
    try:
        yield {"query": query, "dataset_file_id": file["id"]}
    finally:
        client.call("DELETE", "v1", "files", file["id"])


def _received(response: Any) -> list[dict[str, Any]]:
    rows, total = [], int(response.headers["x-total-rows"])
    with progress("Prompting", total) as show:
        for line in response:
            rows.append(json.loads(line))
            show(len(rows))
    if len(rows) < total:
        raise SubmeterError(f"The server stopped after {len(rows):,} of {total:,} rows. Try again.")
    return rows


def _from_batch(client: Client, batch_id: str) -> list[dict[str, Any]]:
    print(f"It runs as a batch. If you leave, `submeter batch download {batch_id}` fetches the rows.", file=sys.stderr)
    with client.open("GET", "v1", "files", wait_for(client, batch_id)["output_file_id"], "content") as response:
        return list(map(json.loads, response))


def _print_cost(cost: dict[str, Any], as_json: bool) -> None:
    quota = cost["quota"]
    if as_json:
        return print_json(cost)
    print(f"{cost['arithmetic']} = {cost['expected_tokens']:,} tokens at most.")
    if quota["limit"] is None:
        return print("This key has no daily limit.")
    verdict = "fits" if cost["fits"] else "does not fit"
    return print(f"{quota['remaining']:,} of today's {quota['limit']:,} are left, so it {verdict}.")
