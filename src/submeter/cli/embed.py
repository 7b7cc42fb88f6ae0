"""`submeter embed`."""

import base64
import contextlib
import re
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from submeter.cli.account import first_endpoint
from submeter.cli.client import Client
from submeter.cli.output import progress, replacing
from submeter.core.errors import InvalidRequest, SubmeterError

_CALLS_AT_ONCE = 3
"""One is computed while the others travel."""


def embed(
    context: typer.Context,
    inputs: Annotated[list[str], typer.Argument(help="Phrases, or a .txt file with one input on each line.")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="By default, the first that embeds.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=".jsonl or .npy. By default, printed.")] = None,
    truncate: Annotated[Literal["NONE", "START", "END"], typer.Option(case_sensitive=False)] = "NONE",
    dimensions: Annotated[int | None, typer.Option(help="For a matryoshka model.")] = None,
) -> None:
    """Turn texts into vectors."""
    if output and output.suffix.lower() not in (".jsonl", ".npy"):
        raise InvalidRequest("End --output with .jsonl or .npy.")
    texts, client = [pair for given in inputs for pair in _read(given)], Client(context)
    if not texts:
        raise InvalidRequest("There is no text to embed.")
    vectors = embeddings(client, model, texts, truncate=truncate, dimensions=dimensions)
    with replacing(output) if output else contextlib.nullcontext(sys.stdout.buffer) as file:
        for index, ((_, text), vector) in enumerate(zip(texts, vectors, strict=True)):
            if not (output and output.suffix.lower() == ".npy"):
                row = {"index": index, "text": text, "embedding": array("f", vector).tolist()}
                file.write(msgspec.json.encode(row) + b"\n")
                continue
            if index == 0:
                from numpy.lib.format import write_array_header_1_0

                shape = (len(texts), len(vector) // 4)
                write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            file.write(vector)


def embeddings(client: Client, model: str | None, texts: list[tuple[str, str]], **fields: object) -> Iterator[bytes]:
    """Each text comes with a name for errors. They are sent in as many calls as the endpoint needs."""
    from concurrent.futures import Future, ThreadPoolExecutor

    model = model or first_endpoint(client, "embedding")
    size = client.call("GET", "v1", "models", model).get("max_inputs", 1)

    def call(start: int) -> list[bytes]:
        names, part = zip(*texts[start : start + size], strict=True)
        try:
            body = {"model": model, "input": part, "encoding_format": "base64", **fields}
            return [
                base64.b64decode(item["embedding"])
                for item in client.call("POST", "v1", "embeddings", body=body)["data"]
            ]
        except SubmeterError as error:
            raise SubmeterError(re.sub(r"^Input (\d+)", lambda which: names[int(which[1])], error.message)) from None

    with progress("Embedding", len(texts)) as show, ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
        pending: deque[Future[list[bytes]]] = deque()
        for start in range(0, len(texts), size):
            pending.append(pool.submit(call, start))
            while len(pending) >= _CALLS_AT_ONCE or (pending and start + size >= len(texts)):
                yield from pending.popleft().result()
                show(start)


def _read(given: str) -> list[tuple[str, str]]:
    from submeter.tables import read_lines

    if given.lower().endswith(".txt"):
        return [(f"Line {number} of {given}", line) for number, line in read_lines(Path(given))]
    if re.fullmatch(r"(?i)\S+\.(csv|tsv|jsonl?|xlsx|parquet|md|pdf)", given):
        raise InvalidRequest(f"{given} names a file, but not a .txt one. Save it as text, with one input on each line.")
    return [(f"The phrase {given[:30]!r}", given)]
