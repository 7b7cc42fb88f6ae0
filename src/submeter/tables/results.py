"""A PROMPT query's rows as a flat table."""

from collections.abc import Iterable
from typing import Any

_COLUMNS = ("sample_index", "template", "model", "prompt", "response", "finish_reason", "tokens")


def flat(row: dict[str, Any]) -> dict[str, Any]:
    given = {f"given.{name}": cell for name, cell in row.get("given", {}).items()}
    return {name: cell for name, cell in row.items() if name != "given"} | given


def columns(rows: Iterable[dict[str, Any]]) -> list[str]:
    """Of flat rows."""
    return list(dict.fromkeys(_COLUMNS) | dict.fromkeys(name for row in rows for name in row))
