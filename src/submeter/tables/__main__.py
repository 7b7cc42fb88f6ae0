"""The process that `convert` starts. It leaves `table` and `outcome` in the folder that it is given."""

import errno
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path

import duckdb
import msgspec

from submeter.core.errors import InvalidRequest, TooLarge
from submeter.tables.dataset import Summary, store
from submeter.tables.upload import Refusal


def attempt(reader: str, source: Path, folder: Path) -> Summary | Refusal:
    try:
        return store(import_module(f"submeter.tables.{reader}").read(source), folder / "spool", folder / "table")
    except InvalidRequest as error:
        return Refusal(error.message, isinstance(error, TooLarge))
    except duckdb.OutOfMemoryException:
        return Refusal("Its rows are too large to hold in memory. Split it, or remove what is not needed.", True)
    except Exception as error:  # On a damaged file, the libraries raise errors of every kind.
        if isinstance(error, ImportError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        detail = str(error).partition("\n")[0].replace(str(source.resolve()), "").replace(str(folder.resolve()), "")
        return Refusal(f"It is damaged, or not in the format that its name says ({detail[:200]}). Save it again.")


if __name__ == "__main__":
    os.nice(10)
    warnings.filterwarnings("ignore", module="openpyxl")  # They are about features that have no bearing on values.
    reader, source, folder = sys.argv[1:]
    Path(folder, "outcome").write_bytes(msgspec.json.encode(attempt(reader, Path(source), Path(folder))))
