"""A trace of requests, from the rows of a table whose cells are text."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from submeter.core.errors import InvalidRequest

MAX_REQUESTS = 5_000_000
MAX_DAYS = 31
_MAX_TOKENS = 10**9
_SIZE = "(tokens?(count)?|length|len)?"
_COLUMNS = {
    "timestamp": r"(timestamp|ts|t|time|date|datetime|created|at|(created|arrived|started)at|arrival|"
    r"(arrival|start|request)time)(utc|s|sec|seconds|ms)?|seconds",
    "input_tokens": rf"(num|n)?(input|prompt|context|request|prefill|in){_SIZE}|tokensin",
    "output_tokens": rf"(num|n)?(output|completion|generated|response|decode|out){_SIZE}|tokensout",
}
_COUNT = re.compile(r"(\d{1,10}|[1-9]\d{0,2}([,'’_\s]\d{3}){1,3})(\.0{1,2}|,0{1,2})?")  # noqa: RUF001
_NUMBER = re.compile(r"-?\d{1,19}([.,]\d+)?([eE][-+]?\d\d?)?")
_EITHER_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_SPREADSHEET_DAYS = range(36_526, 73_051)
"""The years 2000 to 2099."""


class Arrival(NamedTuple):
    at_s: float
    input_tokens: int
    output_tokens: int


def read_trace(rows: Iterable[Mapping[str, str]]) -> list[Arrival]:
    """In order of time, counted from the first request."""
    arrivals: list[Arrival] = []
    columns: list[str] = []
    kinds: set[str] = set()
    for number, row in enumerate(rows, 1):
        if not any(cell.strip() for cell in row.values()):
            continue
        columns = columns or [_column(wanted, list(row)) for wanted in _COLUMNS]
        time, inputs, outputs = (row.get(column, "").strip() for column in columns)
        try:
            at_s, kind = _moment(time, columns[0])
            arrivals.append(Arrival(at_s, _count(inputs, columns[1]), _count(outputs, columns[2])))
        except ValueError as fault:
            raise InvalidRequest(f"Row {number} below the header: {fault}") from None
        kinds.add(kind)
        if len(kinds) > 1:
            raise InvalidRequest(f"Row {number} below the header mixes {' and '.join(sorted(kinds))}. Use one form.")
        if len(arrivals) > MAX_REQUESTS:
            raise InvalidRequest(f"The trace has over {MAX_REQUESTS:,} requests. Replay a part of it.")
    if not any(arrival.input_tokens or arrival.output_tokens for arrival in arrivals):
        raise InvalidRequest(
            f"The trace has no tokens. Give a header and a row for each request: {', '.join(_COLUMNS)}."
        )
    arrivals.sort()
    first, last = arrivals[0].at_s, arrivals[-1].at_s
    if last - first > MAX_DAYS * 86_400:
        raise InvalidRequest(f"The trace spans {(last - first) / 86_400:,.1f} days. Replay at most {MAX_DAYS}.")
    if int(first) in _SPREADSHEET_DAYS and last - first < MAX_DAYS:
        raise InvalidRequest(
            f"Times such as {first:g} look like a spreadsheet's days. Use ISO times, or seconds from 0."
        )
    return [Arrival(at_s - first, inputs, outputs) for at_s, inputs, outputs in arrivals]


def _column(wanted: str, names: list[str]) -> str:
    found = [name for name in names if re.fullmatch(_COLUMNS[wanted], re.sub(r"[\W_]", "", name.casefold()))]
    found = [name for name in found if re.search("token|stamp", name.casefold())] or found  # Not a prompt's own text.
    if len(found) > 1:
        raise InvalidRequest(f"Both {found[0]!r} and {found[1]!r} could be the {wanted}. Keep one such column.")
    if not found:
        header = ", ".join(map(repr, names))[:300]
        raise InvalidRequest(f"The trace has no {wanted} column. Its header has {header}. Use {','.join(_COLUMNS)}.")
    return found[0]


def _count(cell: str, column: str) -> int:
    plain = f"{float(cell):.15g}" if re.fullmatch(r"\d(\.\d+)?[eE]\+?\d\d?", cell) else cell
    if (match := _COUNT.fullmatch(plain)) and (count := int(re.sub(r"\D", "", match[1]))) <= _MAX_TOKENS:
        return count
    raise ValueError(f"{column} is {cell[:40]!r}. Write a whole number from 0 to {_MAX_TOKENS}, such as 1200.")


def _moment(cell: str, column: str) -> tuple[float, str]:
    """Seconds, and the form in which they were written. Forms that are mixed have no common zero."""
    if _NUMBER.fullmatch(cell) and not _EITHER_COMMA.fullmatch(cell):
        number = float(cell.replace(",", "."))
        if number < 1e11:
            return number / (1000 if re.search(r"ms\W*$", column.casefold()) else 1), "numbers"
        while number >= 1e11:  # As seconds this is past the year 5000, so it is Unix time in a finer unit.
            number /= 1000
        return number, "numbers"
    try:
        moment = datetime.fromisoformat(re.sub(r" ?UTC$", "Z", cell.upper().replace("/", "-")))
    except ValueError:
        raise ValueError(f"{column} is {cell[:40]!r}. Write 2030-06-15 12:00:00.5, or seconds such as 12.5.") from None
    if moment.tzinfo:
        return moment.timestamp(), "times with a zone"
    return moment.replace(tzinfo=UTC).timestamp(), "times without a zone"
