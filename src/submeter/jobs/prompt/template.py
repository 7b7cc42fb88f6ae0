"""Templates. Unlike in `str.format`, what stands between braces is only ever a column's name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from submeter.jobs.prompt.names import Columns

PIECE = re.compile(r"\{\{|\}\}|\{([^{}]++)\}|([{}])")
"""An escaped brace, a column, or a stray brace."""
BRACES = "For a brace itself, write {{ or }}."


@dataclass(frozen=True)
class Template:
    text: str
    alias: str | None = None

    @property
    def label(self) -> str:
        return self.alias or self.text

    def columns(self, known: Columns) -> list[str]:
        """The column of each placeholder in turn. One that is not `known` is refused."""
        return [known.resolve(piece[1], BRACES) for piece in PIECE.finditer(self.text) if piece[1]]

    def filler(self, known: Columns) -> Callable[[Mapping[str, str]], str]:
        """Fills it from a row in one pass, so braces in a value stay as they are."""
        form, columns = PIECE.sub(lambda piece: "{}" if piece[1] else piece[0], self.text), self.columns(known)
        return lambda row: form.format(*map(row.__getitem__, columns))
