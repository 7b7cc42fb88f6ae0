"""Compiles conditions to SQL over text cells. Columns go in by position, and values as parameters.

A cell that cannot be read as its comparison needs is unknown, like SQL's NULL. Each such reading is recorded as a
`Doubt`, so that a row whose fate hangs on one can be reported instead of dropped.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from submeter.core.errors import InvalidRequest
from submeter.jobs.prompt.names import Columns, shown
from submeter.jobs.prompt.query import (
    Among,
    Blank,
    Call,
    Column,
    Comparison,
    Condition,
    Constant,
    Junction,
    Match,
    Not,
    Value,
)

NUMBER = r"[+-]?([0-9]{1,38}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?"
DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9:.]+(Z|[+-][0-9:]+)?)?"
TIME = r"[0-9]{1,2}:[0-9]{2}(:[0-9.]+)?"
AMOUNT = r"([A-Z]{3}\pZ|[A-Z]\$)?[^\pL\pN]*\pN[\pN.,/\x27\x{2019}\pZ]*([eE][+-]?[0-9]+)?[^\pL\pN]*(\pL{1,4}\.?)?"
WORDED_DATE = r"([0-9]{1,2}[ .-]+\pL+|\pL+\.? [0-9]{1,2})[ .,-]+[0-9]{2,4}|[0-9]+([./-][0-9]+[./-])[0-9]{4}"
SHORT_DATE = r"[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}|[0-9]{4}-([0-9]-[0-9]{1,2}|[0-9]{2}-[0-9])"
SHORT_TIME = r"([0-9-]{10} )?([0-9]:[0-9:.]{2,}|[0-9]{1,2}:[0-9:.]{2,}\pZ?[AaPp][Mm])"
FIGURE = rf"{AMOUNT}|({WORDED_DATE}|{SHORT_DATE})( [0-9]+:.*)?|{SHORT_TIME}"
"""What text order would get wrong: numbers, and also 1,5 and $20 and 9 kg and 01/02/2024 and 3 Jan 2024 and 9:30."""
SPACES = "' ' || chr(9) || chr(10) || chr(13) || chr(160)"
MACROS = f"""
CREATE MACRO strip(x) AS trim(x, {SPACES});
CREATE MACRO is_figure(x) AS regexp_full_match(x, '{FIGURE}');
CREATE MACRO as_text(x) AS nfc_normalize(x);
CREATE MACRO as_boolean(x) AS TRY_CAST(strip(x) AS BOOLEAN);
CREATE MACRO with_seconds(x) AS regexp_replace(x, '([ T][0-9]+:[0-9]+)([Z+-])', '\\1:00\\2');
CREATE MACRO as_date(x) AS CASE WHEN regexp_full_match(strip(x), '{DATE}')
    THEN TRY_CAST(with_seconds(strip(x)) AS TIMESTAMPTZ) END;
CREATE MACRO as_time(x) AS CASE WHEN regexp_full_match(strip(x), '{TIME}') THEN TRY_CAST(strip(x) AS TIME) END;
CREATE MACRO as_number(x) AS CASE WHEN regexp_full_match(strip(x), '{NUMBER}')
    THEN {{'near': strip(x)::DOUBLE, 'whole': coalesce(TRY_CAST(strip(x) AS HUGEINT), 0)}} END;
"""
"""A double alone would take two long identifiers for the same number, so `whole` breaks its ties."""
ADVICE = {
    "number": "a plain number such as 1234.5",
    "date": "a date such as 2024-12-31",
    "time": "a time of day such as 17:30",
    "boolean": "true or false",
}


class Doubt(NamedTuple):
    when: str
    """SQL that is true of a row whose cell cannot be read."""
    cell: str
    value: Value
    kind: str


def describe(value: Value) -> str:
    """The column that a value comes from."""
    if isinstance(value, Call):
        return describe(value.arguments[0])
    return f"The column {shown(value.name)}" if isinstance(value, Column) else "The query"


def is_text(value: Value) -> bool:
    """Whether the query itself asks for text."""
    return isinstance(value, Call) and value.function in ("text", "lower", "upper")


class Compiler:
    def __init__(self, columns: Sequence[str], is_figure: Callable[[str], bool]) -> None:
        """`is_figure` asks DuckDB about a constant, since Python cannot read the pattern."""
        self._constant_is_figure = is_figure
        self.positions = {name: position for position, name in enumerate(columns)}
        self.columns = Columns(columns)
        self.parameters: dict[str, Any] = {}
        self.doubts: list[Doubt] = []
        self._figures: dict[str, int] = {}

    def bind(self, value: str | list[str]) -> str:
        self.parameters[name := f"p{len(self.parameters)}"] = value
        return f"${name}::VARCHAR" + "[]" * isinstance(value, list)

    def value(self, value: Value) -> str:
        """Always of type VARCHAR, and never NULL."""
        match value:
            case Column(name):
                return f"c{self.positions[self.columns.resolve(name, 'Text goes in single quotes.')]}"
            case Constant(_, text):
                return self.bind(text)
            case Call(function, arguments):
                name = {"trim": "strip", "text": "as_text", "length": "length_grapheme"}.get(function, function)
                return f"{name}({', '.join(map(self.value, arguments))})::VARCHAR"

    def read(self, value: Value, kind: str, only_if: str = "true") -> str:
        cell = self.value(value)
        if isinstance(value, Constant) and kind == "number":
            _check_number(value.text)
        if kind != "text":
            self.doubts.append(
                Doubt(f"({only_if} AND strip({cell}) <> '' AND as_{kind}({cell}) IS NULL)", cell, value, kind)
            )
        return f"as_{kind}({cell})"

    def condition(self, condition: Condition) -> str:
        match condition:
            case Junction(operator, conditions):
                return "(" + f" {operator} ".join(map(self.condition, conditions)) + ")"
            case Not(inner):
                return f"(NOT {self.condition(inner)})"
            case Blank(value):
                return f"(strip({self.value(value)}) = '')"
            case Match(value, regex):
                return f"regexp_full_match({self.read(value, 'text')}, {self.bind(regex)})"
            case Among(value, choices):
                kinds = dict.fromkeys(choice.kind for choice in choices)
                return "(" + " OR ".join(self._among(value, kind, choices) for kind in kinds) + ")"
            case Comparison(left, operator, right):
                return self._comparison(left, operator, right)

    def _among(self, value: Value, kind: str, choices: tuple[Constant, ...]) -> str:
        texts = [choice.text for choice in choices if choice.kind == kind]
        if kind == "number":
            for text in texts:
                _check_number(text)
        cell = self.read(value, kind)
        listed = f"SELECT as_{kind}(choice) FROM unnest({self.bind(texts)}) AS choices(choice)"
        return f"CASE WHEN {cell} IS NOT NULL THEN {cell} IN ({listed}) END"

    def _comparison(self, left: Value, operator: str, right: Value) -> str:
        ordered = operator not in ("=", "<>")
        kind = _kind((left, right), ordered, self._constant_is_figure)
        if kind is not None and kind != "text":
            return f"({self.read(left, kind)} {operator} {self.read(right, kind)})"
        one, other = self.value(left), self.value(right)
        texts = f"(as_text({one}) {operator} as_text({other}))"
        if ordered and Constant("text", "") not in (left, right):  # An empty cell is neither before nor after anything.
            texts = f"CASE WHEN strip({one}) <> '' AND strip({other}) <> '' THEN {texts} END"
        if kind == "text":
            return texts
        if not ordered:
            return f"coalesce(as_number({one}) {operator} as_number({other}), {texts})"
        figures = f"({self._is_figure(one)} OR {self._is_figure(other)})"
        numbers = f"{self.read(left, 'number', figures)} {operator} {self.read(right, 'number', figures)}"
        dates = f"as_date({one}) {operator} as_date({other})"
        return f"CASE WHEN {figures} THEN {numbers} ELSE coalesce({dates}, {texts}) END"

    def _is_figure(self, cell: str) -> str:
        return f"figures[{self._figures.setdefault(cell, len(self._figures) + 1)}]"

    def with_figures(self, table: str) -> str:
        """Adds the column that the conditions so far need.

        DuckDB takes milliseconds to compile the pattern: once for each place where it stands, but in a loop, once for
        every 2,048 cells. So only a query of many columns gets the loop.
        """
        if len(self._figures) > 32:
            figures = f"is_figure(cell) FOR cell IN [{', '.join(self._figures)}]"
        else:
            figures = ", ".join(f"is_figure({cell})" for cell in self._figures)
        return f"(SELECT *, [{figures}] AS figures FROM {table})" if figures else table


def _check_number(text: str) -> None:
    if not re.fullmatch(NUMBER, text.strip()):
        raise InvalidRequest(
            f"{shown(text)} is not {ADVICE['number']}, of up to 38 digits. "
            "Write dates as '2024-12-31', and compare other text with text(column).",
            param="query",
        )


def _kind(sides: tuple[Value, Value], ordered: bool, is_figure: Callable[[str], bool]) -> str | None:
    """How the query asks for two values to be compared. None leaves it to each row's cells."""
    constants = [side for side in sides if isinstance(side, Constant)]
    if typed := next((side.kind for side in constants if side.kind != "text"), None):
        return typed
    if any(map(is_text, sides)):
        return "text"
    if not constants:
        return None
    if ordered and re.fullmatch(DATE, constants[0].text):
        return "date"
    if ordered and re.fullmatch(TIME, constants[0].text):
        return "time"
    return "number" if ordered and is_figure(constants[0].text) else "text"
