"""Turns an uploaded file into a dataset, in a process of its own.

The readers hold the interpreter for as long as they run, which would stall the server's streams. And no check
beforehand can bound what a compressed file will cost, whereas a process can be watched and ended.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from submeter.core.errors import InvalidRequest, TooLarge
from submeter.core.jobs import MAX_FILE_BYTES
from submeter.tables.dataset import Summary
from submeter.tables.limits import at_most

READERS = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".txt": "delimited",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "workbook",
}
MAX_SECONDS = 600
MAX_MEMORY_BYTES = 2 * 2**30


class Refusal(msgspec.Struct, tag=True):
    message: str
    too_large: bool = False


def convert(source: Path, filename: str, target: Path) -> Summary:
    """Reads `source` as the suffix of `filename` says. `target` is written whole or not at all."""
    try:
        if not (reader := READERS.get(Path(filename).suffix.lower())):
            raise InvalidRequest(
                f"A dataset's name must end in one of {', '.join(READERS)}. Save it in one of these formats."
            )
        at_most(MAX_FILE_BYTES, source.stat().st_size, "bytes")
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            _run(reader, str(source), folder)
            outcome: Summary | Refusal = msgspec.json.decode(
                Path(folder, "outcome").read_bytes(), type=Summary | Refusal
            )
            if isinstance(outcome, Refusal):
                raise (TooLarge if outcome.too_large else InvalidRequest)(outcome.message)
            Path(folder, "table").replace(target)
            return outcome
    except InvalidRequest as error:
        raise type(error)(f"{filename}: {error.message}", param="file") from None


def _run(*arguments: str) -> None:
    deadline = time.monotonic() + MAX_SECONDS
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "submeter.tables", *arguments], stdin=subprocess.DEVNULL
    ) as child:
        try:
            while child.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    if psutil.Process(child.pid).memory_info().rss > MAX_MEMORY_BYTES or time.monotonic() > deadline:
                        raise TooLarge(
                            f"Reading it takes over {MAX_SECONDS} seconds or {MAX_MEMORY_BYTES >> 30} GB of memory. "
                            "Split it, or save it as CSV."
                        )
                time.sleep(0.02)
        finally:
            child.kill()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
