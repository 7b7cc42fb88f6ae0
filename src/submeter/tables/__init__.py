"""Tables in files: what people upload, and what they take away. DuckDB and openpyxl load on first use."""

from submeter.tables.dataset import fold, stored_rows
from submeter.tables.export import check_output, write_csv, write_table
from submeter.tables.text import read_lines
from submeter.tables.upload import convert

__all__ = ["check_output", "convert", "fold", "read_lines", "stored_rows", "write_csv", "write_table"]
