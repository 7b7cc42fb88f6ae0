"""`submeter cache`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from submeter.cli.account import own_tenant
from submeter.cli.client import Client
from submeter.cli.embed import embeddings
from submeter.cli.output import AsJson, print_rows
from submeter.cli.rows import read_rows
from submeter.core.errors import InvalidRequest
from submeter.core.vectors import shorten

group = typer.Typer(help="The response cache.", no_args_is_help=True)
_COLUMNS = (
    ("a", "question1", "sentence1", "text1"),
    ("b", "question2", "sentence2", "text2"),
    ("same", "is duplicate", "label"),
)
_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@group.command()
def purge(
    context: typer.Context, tenant: Annotated[str | None, typer.Argument(help="By default, the key's own.")] = None
) -> None:
    """Remove a tenant's cached replies."""
    client = Client(context)
    tenant = tenant or own_tenant(client)
    print(f"Removed {client.call('DELETE', 'admin', 'tenants', tenant, 'cache')['deleted']:,} replies of {tenant}.")


@group.command()
def evaluate(
    context: typer.Context,
    pairs: Annotated[Path, typer.Argument(help="A table with the columns a, b and same (true or false).")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="By default, the first that embeds.")] = None,
    threshold: Annotated[list[float] | None, typer.Option(help="Give it once for each to try.")] = None,
    metric: Literal["cosine", "dot_product", "euclidean"] = "cosine",
    dimensions: Annotated[int | None, typer.Option(min=1, help="As in the endpoint's `cache`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show by threshold how many same-meaning pairs the semantic cache would serve, and how many others."""
    from submeter.gateway.cache.nearest import score
    from submeter.gateway.meaning import same_meaning

    read = [_pair(number, row) for number, row in enumerate(read_rows(pairs), 1)]
    texts = [(f"Row {number}", text) for number, pair in enumerate(read, 1) for text in pair[:2]]
    found = embeddings(Client(context), model, texts, truncate="END")
    vectors = (shorten(vector, dimensions) if dimensions else vector for vector in found)
    scores = [score(metric, first, second) for first, second in zip(vectors, vectors, strict=True)]
    verified = [a == b or same_meaning(a, b) for a, b, _ in read]

    def rate(least: float, verify: bool, label: bool) -> float | None:
        cases = zip(read, scores, verified, strict=True)
        served = [value >= least and (passes or not verify) for pair, value, passes in cases if pair[2] == label]
        return sum(served) / len(served) if served else None

    rows: list[dict[str, Any]] = [
        {
            "verify": verify,
            "threshold": least,
            "hit_rate": rate(least, verify, True),
            "false_hit_rate": rate(least, verify, False),
        }
        for verify in (True, False)
        for least in threshold or (0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.98)
    ]
    print_rows(rows, rows[0], as_json)


def _pair(number: int, row: dict[str, str]) -> tuple[str, str, bool]:
    from submeter.tables import fold

    cells = {fold(name): cell for name, cell in row.items()}
    if not all(cells.keys() & names for names in _COLUMNS):
        raise InvalidRequest(f"The table needs the columns a, b and same. It has {', '.join(row)}.")
    a, b, label = (next(cells[name] for name in names if name in cells) for names in _COLUMNS)
    if not (a and b and fold(label) in _LABELS):
        raise InvalidRequest(f"Row {number} needs two texts, and true or false in `same`.")
    return a, b, _LABELS[fold(label)]
