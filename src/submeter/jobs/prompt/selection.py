"""Runs a SELECT over one stored dataset."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb

from submeter.core.errors import InvalidRequest
from submeter.jobs.prompt.compiler import ADVICE, MACROS, Compiler, Doubt, describe, is_text
from submeter.jobs.prompt.names import Columns, shown
from submeter.jobs.prompt.query import MAX_CELLS, MAX_CHARACTERS, MAX_ROWS, Column, Constant, Key, Select, Value
from submeter.jobs.prompt.template import Template
from submeter.tables import duck
from submeter.tables.limits import MAX_COLUMNS

MAX_SECONDS = 60
MAX_KEYS = 16


def run(select: Select, path: Path, templates: Sequence[Template], *, whole: bool) -> list[dict[str, str]]:
    """Rows stay in memory while their query waits, so unless they are wanted `whole`, they hold only what is used."""
    try:
        with duck.connect(path) as connection, _deadline(connection):
            selection = Selection(connection, path, select)
            used = {name: None for template in templates for name in template.columns(selection.named)}
            return selection.rows(list(selection.outputs if whole else used))
    except duckdb.InterruptException, duckdb.OutOfMemoryException:
        message = f"The SELECT needs over {MAX_SECONDS} seconds or 1 GB of memory. Simplify it, or split the dataset."
        raise InvalidRequest(message, param="query") from None


@contextmanager
def _deadline(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        wait_s: float = MAX_SECONDS
        while not done.wait(wait_s):
            connection.interrupt()
            wait_s = 0.01  # An interrupt that falls between two statements is lost.

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


class Selection:
    def __init__(self, connection: duckdb.DuckDBPyConnection, path: Path, select: Select) -> None:
        self.connection, self.select = connection, select
        connection.execute(MACROS)
        source = {"path": duck.pattern(path)}
        columns = [name for name, *_ in connection.execute(f"DESCRIBE FROM {duck.PARQUET}", source).fetchall()]
        self.compiler = Compiler(columns, self._is_figure)
        self.compiler.parameters |= source
        renamed = ", ".join(f"#{position + 1} AS c{position}" for position in range(len(columns)))
        self.outputs = _outputs(select, columns)
        self.named = Columns(self.outputs)
        self.where = self.compiler.condition(select.where) if select.where else "true"
        self.table = self.compiler.with_figures(
            f"(SELECT {renamed}, row_number() OVER () AS place FROM {duck.PARQUET})"
        )

    def rows(self, names: list[str]) -> list[dict[str, str]]:
        self._refuse_doubts(f"{self.where} IS NULL", self.compiler.doubts, "WHERE cannot compare it")
        if len(self.select.order) > MAX_KEYS:
            raise InvalidRequest(f"ORDER BY may have {MAX_KEYS} keys. Remove some.", param="query")
        order = ", ".join([*map(self._key, self.select.order), "place"])
        limit = MAX_ROWS + 1 if self.select.limit is None else min(self.select.limit, MAX_ROWS + 1)
        # Only the rows' places are sorted, and their cells are fetched once it is known that they fit.
        self._execute(
            f"CREATE TEMP TABLE chosen AS SELECT place FROM {self.table} WHERE {self.where} "
            f"ORDER BY {order} LIMIT {limit} OFFSET {self.select.offset}"
        )
        places = [place for (place,) in self._execute("FROM chosen").fetchall()]
        if len(places) > MAX_ROWS:
            message = f"The SELECT gives over {MAX_ROWS:,} rows. Narrow it with WHERE, or LIMIT and OFFSET."
            raise InvalidRequest(message, param="query")
        if not names:
            return [{} for _ in places]
        cells = ", ".join(self.compiler.value(Column(self.outputs[name])) for name in names)
        chosen = f"FROM {self.table} WHERE place IN (FROM chosen)"
        [(size,)] = self._execute(f"SELECT sum(list_sum([strlen(cell) FOR cell IN [{cells}]])) {chosen}").fetchall()
        if (size or 0) > MAX_CHARACTERS or len(places) * len(names) > MAX_CELLS:
            message = f"The SELECT gives over {MAX_CHARACTERS // 2**20} MB or {MAX_CELLS:,} cells. Select less."
            raise InvalidRequest(message, param="query")
        result = self._execute(f"SELECT place, {cells} {chosen}")
        found = {place: row for place, *row in iter(result.fetchone, None)}  # `fetchall` would hold them twice.
        return [dict(zip(names, found.pop(place), strict=True)) for place in places]

    def _execute(self, sql: str) -> duckdb.DuckDBPyConnection:
        """DuckDB refuses a parameter that the statement does not use."""
        return self.connection.execute(
            sql, {name: self.compiler.parameters[name] for name in re.findall(r"\$(\w+)", sql)}
        )

    def _is_figure(self, text: str) -> bool:
        return self.connection.execute("SELECT is_figure(?)", [text]).fetchall() == [(True,)]

    def _refuse_doubts(self, among: str, doubts: list[Doubt], problem: str) -> None:
        if not doubts:
            return
        doubts = list({doubt.when: doubt for doubt in doubts}.values())
        which = " ".join(f"WHEN {doubt.when} THEN ({index}, {doubt.cell})" for index, doubt in enumerate(doubts))
        sql = f"SELECT place, CASE {which} END AS doubt FROM {self.table} WHERE {among} AND doubt IS NOT NULL"
        for place, (index, cell) in self._execute(f"{sql} ORDER BY place LIMIT 1").fetchall():
            doubt = doubts[index]
            raise InvalidRequest(
                f"{describe(doubt.value)} has {shown(cell)} in data row {place}. That is not {ADVICE[doubt.kind]}, so "
                f"{problem}. Correct the file, leave such rows out as in WHERE price <> 'n/a', mend them as in "
                "replace(price, ',', '.'), or treat the column as text with text(price).",
                param="query",
            )

    def _key(self, key: Key) -> str:
        """One figure among the rows makes the order numeric, and then every cell must be a number or empty."""
        value = self._sorted(key.value)
        cell = self.compiler.value(value)
        figures = f"SELECT 1 FROM {self.table} WHERE {self.where} AND is_figure({cell}) LIMIT 1"
        if not is_text(value) and self._execute(figures).fetchall():
            sql = self.compiler.read(value, "number")
            self._refuse_doubts(self.where, self.compiler.doubts[-1:], "ORDER BY cannot place it")
        else:
            sql = f"strip_accents(lower(nullif(strip({cell}), '')))"
            if not is_text(value):  # Written in one form and zone, dates sort as text.
                sql = f"coalesce(as_date({cell})::VARCHAR, {sql})"
        return f"{sql} {'DESC' if key.descending else 'ASC'} NULLS LAST"

    def _sorted(self, value: Value) -> Value:
        """As in SQL, a key may be the alias or the position of a selected column."""
        if isinstance(value, Constant):
            positions = {str(position): column for position, column in enumerate(self.outputs.values(), 1)}
            if value.kind != "number" or value.text not in positions:
                message = (
                    f"ORDER BY {shown(value.text)} names no column. Put a column's name in double quotes, or in none."
                )
                raise InvalidRequest(message, param="query")
            return Column(positions[value.text])
        if isinstance(value, Column) and value.name in self.named:
            return Column(self.outputs[self.named.resolve(value.name)])
        return value


def _outputs(select: Select, columns: list[str]) -> dict[str, str]:
    """Each name in the result, with the column that it comes from."""
    outputs: dict[str, str] = {}
    known = Columns(columns)
    for output in select.outputs:
        for column in columns if output.column is None else [known.resolve(output.column)]:
            if (name := output.alias or column) in outputs:
                raise InvalidRequest(
                    f"{shown(name)} is selected twice. Remove one, or rename it with AS.", param="query"
                )
            outputs[name] = column
        if len(outputs) > MAX_COLUMNS:
            raise InvalidRequest(f"A SELECT may give {MAX_COLUMNS:,} columns. Select fewer.", param="query")
    return outputs
