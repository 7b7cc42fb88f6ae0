"""A parsed query. Names and values are data here, and none of them ever becomes SQL text."""

from dataclasses import dataclass
from typing import Any, Literal

from submeter.jobs.prompt.template import Template

MAX_ROWS = 50_000
MAX_CELLS = 5_000_000
MAX_CHARACTERS = 200 * 2**20
"""Of all the rows, and of all the prompts: as much as a batch may hold."""


@dataclass(frozen=True)
class Column:
    name: str


@dataclass(frozen=True)
class Constant:
    kind: Literal["text", "number", "boolean"]
    text: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Value, ...]


type Value = Column | Constant | Call


@dataclass(frozen=True)
class Comparison:
    left: Value
    operator: str
    right: Value


@dataclass(frozen=True)
class Among:
    value: Value
    choices: tuple[Constant, ...]


@dataclass(frozen=True)
class Match:
    value: Value
    regex: str


@dataclass(frozen=True)
class Blank:
    value: Value


@dataclass(frozen=True)
class Not:
    condition: Condition


@dataclass(frozen=True)
class Junction:
    operator: Literal["AND", "OR"]
    conditions: tuple[Condition, ...]


type Condition = Comparison | Among | Match | Blank | Not | Junction


@dataclass(frozen=True)
class Output:
    column: str | None
    """None is `*`."""
    alias: str | None = None


@dataclass(frozen=True)
class Key:
    value: Value
    descending: bool


@dataclass(frozen=True)
class Select:
    outputs: tuple[Output, ...]
    dataset: str
    where: Condition | None
    order: tuple[Key, ...]
    limit: int | None
    offset: int


@dataclass(frozen=True)
class Query:
    templates: tuple[Template, ...]
    options: dict[str, Any]
    """Checked fields of `ChatRequest`."""
    metadata: bool
    models: list[str]
    given: Select | dict[str, str | tuple[str, ...]]

    @property
    def dataset(self) -> str | None:
        return self.given.dataset if isinstance(self.given, Select) else None
