"""Options that take a fraction."""

import math
from typing import Any

import typer


def number(help: str, *, least: float = 0, most: float = 1e12) -> Any:
    """A range alone lets `nan` through."""

    def check(value: float | None) -> float | None:
        if value is not None and (math.isnan(value) or not least <= value <= most):
            raise typer.BadParameter(f"Give a number from {least:g} to {most:g}.")
        return value

    return typer.Option(help=help, callback=check)
