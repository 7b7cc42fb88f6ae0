"""DuckDB, shut in: it can touch the files that it is given and no others, in bounded memory."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "1GB",
    "temp_directory": "",
    "threads": 1,
    "async_threads": 0,  # They read ahead, and so hold most of a file at once.
}
PARQUET = "read_parquet($path, hive_partitioning = false)"


@contextmanager
def connect(*paths: Path) -> Iterator["DuckDBPyConnection"]:
    import duckdb

    with duckdb.connect(config=SETTINGS) as connection:
        allowed = [name for path in paths for name in (str(path.resolve()), pattern(path))]
        connection.execute("SET allowed_paths = ?", [allowed])
        connection.execute(
            "SET TimeZone = 'UTC'; SET enable_progress_bar = false; "
            "SET enable_external_access = false; SET lock_configuration = true"
        )
        yield connection


def pattern(path: Path) -> str:
    """DuckDB takes every name that it reads for a pattern."""
    return glob.escape(str(path.resolve()))


def write_parquet(spool: Path, columns: Sequence[tuple[str, str]], target: Path) -> None:
    """Copies a file of one JSON array a line. Each column is a name, and SQL over the array `cells`."""
    quoted = ", ".join(f'{sql} AS "{name.replace(chr(34), chr(34) * 2)}"' for name, sql in columns)
    layout = "format = 'newline_delimited', records = false, columns = {cells: 'VARCHAR[]'}"
    source = f"read_json($path, {layout}, hive_partitioning = false)"
    options = "FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 8192, USE_TMP_FILE false"
    with connect(spool, target) as connection:
        values = {"path": pattern(spool), "target": str(target.resolve())}
        connection.execute(f"COPY (SELECT {quoted} FROM {source}) TO $target ({options})", values)
