"""The PROMPT language: from a query's text to its prompts. Lark and DuckDB load on first use."""

from submeter.jobs.prompt.given import rows
from submeter.jobs.prompt.names import Columns
from submeter.jobs.prompt.query import Query
from submeter.jobs.prompt.syntax import parse
from submeter.jobs.prompt.template import Template

__all__ = ["Columns", "Query", "Template", "parse", "rows"]
