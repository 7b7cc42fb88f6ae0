"""The rows that a query's GIVEN clause yields."""

from collections import Counter
from pathlib import Path

from submeter.core.errors import InvalidRequest
from submeter.jobs.prompt.names import Columns, shown
from submeter.jobs.prompt.query import MAX_CELLS, MAX_CHARACTERS, Query, Select


def rows(query: Query, table: Path | None = None) -> list[dict[str, str]]:
    """`table` is what `tables.convert` wrote for `query.dataset`. Every row returned can fill every template."""
    if not isinstance(query.given, Select):
        found = _written(query.given)
    elif table is None:
        raise InvalidRequest(f"There is no dataset {shown(query.given.dataset)}. Upload it first.", param="query")
    else:
        from submeter.jobs.prompt import selection  # It loads DuckDB.

        found = selection.run(query.given, table, query.templates, whole=query.metadata)
    if found and _characters(query, found) > MAX_CHARACTERS:
        what = "The prompts, each with its row for METADATA," if query.metadata else "The prompts"
        raise InvalidRequest(f"{what} come to over {MAX_CHARACTERS:,} characters. Use fewer rows.", param="query")
    return found


def _characters(query: Query, found: list[dict[str, str]]) -> int:
    """All that the requests and their results repeat: a short query can say one long value many times over."""
    known, templates = Columns(found[0]), query.templates
    uses = Counter(column for template in templates for column in template.columns(known))
    fixed = sum(len(template.text) + len(template.alias or "") + len(str(query.options)) for template in templates)
    if query.metadata:
        uses.update(dict.fromkeys(found[0], len(templates)))
        fixed += len(templates) * sum(map(len, found[0]))
    filled = sum(count * len(row[column]) for column, count in uses.items() for row in found)
    return (len(found) * fixed + filled) * max(len(query.models), 1)


def _written(given: dict[str, str | tuple[str, ...]]) -> list[dict[str, str]]:
    count = max((len(value) for value in given.values() if isinstance(value, tuple)), default=1)
    if count * len(given) > MAX_CELLS:
        raise InvalidRequest(f"GIVEN makes over {MAX_CELLS:,} cells. Give fewer columns or values.", param="query")
    return [
        {name: value if isinstance(value, str) else value[at] for name, value in given.items()} for at in range(count)
    ]
