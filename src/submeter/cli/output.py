"""Tables for people, and JSON for programs."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from submeter.core.outputs import drafting

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: str) -> str:
    """A model's reply must not drive the terminal."""
    return _CONTROLS.sub("", text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_rows(rows: list[dict[str, Any]], columns: Iterable[str], as_json: bool = False) -> None:
    if as_json:
        return print_json(rows)
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, names = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), list(columns)
    for name in names:
        numeric = any(type(row.get(name)) in (int, float) for row in rows)
        table.add_column(name.replace("_", " "), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(name, row.get(name))) for name in names))
    console = Console()
    return (console if console.is_terminal else Console(width=10_000)).print(table)


def _cell(name: str, value: Any) -> str:
    if value is None or value == {}:
        return "-"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_cell(key, inner)}" for key, inner in value.items() if inner is not None)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name.endswith("_at") and isinstance(value, int):
        return f"{datetime.fromtimestamp(value, UTC).astimezone():%Y-%m-%d %H:%M %Z}"
    if name.endswith("_rate"):
        return f"{value:.2%}"
    if name == "parameters":
        return f"{value / 1e9:.1f}B" if value >= 1e9 else f"{value / 1e6:.3g}M"
    if isinstance(value, int | float):
        return f"{value:,.15g}"
    return printable(str(value))


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function that sets how much is done, and the label too. The bar shows only on a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done, text=None: bar.update(task, completed=done, description=text)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    with drafting(path) as draft, draft.open("wb") as file:
        yield file
