"""`submeter simulate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from submeter.cli.numbers import number
from submeter.cli.output import AsJson, print_json, print_rows
from submeter.cli.rows import read_rows
from submeter.control.autoscale import SCALE_DOWN_S, Band
from submeter.core.errors import InvalidRequest

_MAX_CHUNKS = 10_000
_SHOWN = ["wait_p50_s", "wait_p95_s", "wait_p99_s", "wait_max_s", "mean_chunks", "peak_chunks", "starts", "chunk_hours"]


def simulate(
    trace: Annotated[Path, typer.Argument(help="A table of requests: timestamp, input_tokens, output_tokens.")],
    chunk: Annotated[int, typer.Option(min=1, help="Tokens a second of one replica. `submeter bench` measures it.")],
    start_s: Annotated[float, number("Seconds that a replica takes to start.", most=3600)] = 15,
    least: Annotated[
        int | None, typer.Option("--min", min=0, help="Tokens a second, in whole chunks. By default, one chunk.")
    ] = None,
    most: Annotated[
        int | None, typer.Option("--max", min=1, help="Tokens a second, in whole chunks. By default, no limit.")
    ] = None,
    scale_down_s: Annotated[float, number("How long a burst is remembered.", least=1, most=86_400)] = SCALE_DOWN_S,
    price_per_hour: Annotated[float | None, number("The price of one chunk.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace through the autoscaler, and show waits and cost beside those of holding the peak."""
    from submeter.control import simulation
    from submeter.control.trace import read_trace

    low, high = _chunks("--min", least, chunk, 1), _chunks("--max", most, chunk, _MAX_CHUNKS)
    if low > high:
        raise InvalidRequest("--min is above --max. Lower it.")
    band, arrivals = Band(chunk, low, high, scale_down_s), read_trace(read_rows(trace))
    scaled, held = simulation.replay(arrivals, band, start_s), simulation.hold_peak(arrivals, band)
    policies: dict[str, dict[str, Any]] = {
        name: asdict(outcome) | {"cost": None if price_per_hour is None else outcome.chunk_hours * price_per_hour}
        for name, outcome in {"autoscaled": scaled, "peak_held": held}.items()
    }
    count, ratio, seconds = len(arrivals), scaled.chunk_hours / held.chunk_hours, round(arrivals[-1].at_s, 3)
    if as_json:
        return print_json({"requests": count, "seconds": seconds, **policies, "cost_ratio": ratio})
    shown = _SHOWN if price_per_hour is None else [*_SHOWN, "cost"]
    rows = [{"policy": name.replace("_", " ")} | {k: round(row[k], 2) for k in shown} for name, row in policies.items()]
    print(f"{count:,} requests in {seconds:,.0f} s. A chunk is {chunk:,} tokens/s and starts in {start_s:g} s.\n")
    print_rows(rows, ["policy", *shown])
    return print(f"\nAutoscaling costs {ratio:.1%} of holding the peak minute. Replicas are paid for while they start.")


def _chunks(option: str, tokens_per_s: int | None, chunk: int, default: int) -> int:
    if tokens_per_s is None:
        return default
    chunks, rest = divmod(tokens_per_s, chunk)
    if rest:
        raise InvalidRequest(f"{option} is in tokens a second, in whole chunks of {chunk}. Try {(chunks + 1) * chunk}.")
    if chunks > _MAX_CHUNKS:
        raise InvalidRequest(f"{option} is over {_MAX_CHUNKS:,} chunks. Lower it.")
    return chunks
