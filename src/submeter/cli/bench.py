"""`submeter bench`."""

import re
import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from submeter.cli.client import Client
from submeter.cli.numbers import number
from submeter.cli.output import AsJson, print_json, print_rows
from submeter.cli.rows import read_rows
from submeter.core.errors import InvalidRequest
from submeter.settings import Settings

if TYPE_CHECKING:
    from submeter.loadtest.client import Target
    from submeter.loadtest.sweep import Level

STANDARD = (2048, 256)
_MAX_CONCURRENCY = 4096


class LoadUnit(StrEnum):
    TOKENS = "tokens/s"
    REQUESTS = "requests/min"


def bench(
    context: typer.Context,
    endpoint: Annotated[str, typer.Argument(help="The name that a client puts in `model`.")],
    input_tokens: Annotated[
        int | None, typer.Option(min=1, max=10**7, help="A prompt's length. Default: 2048.")
    ] = None,
    output_tokens: Annotated[int, typer.Option(min=1, help="A reply's length; with a dataset, its limit.")] = STANDARD[
        1
    ],
    dataset: Annotated[Path | None, typer.Option(help="A table of your own prompts.")] = None,
    column: Annotated[str | None, typer.Option(help="Its column. By default `prompt`, `messages` or the like.")] = None,
    concurrency: Annotated[str, typer.Option(help="Such as 1,4,16. By default it doubles while that helps.")] = "",
    seconds: Annotated[float, number("The least time at each concurrency.", most=86_400)] = 10,
    peak_load: Annotated[float | None, number("Recommend a throughput band that reaches this load.")] = None,
    base_load: Annotated[float, number("The load that the band should always be ready for.")] = 0,
    load_unit: Annotated[LoadUnit, typer.Option(help="The unit of both loads.")] = LoadUnit.TOKENS,
    plot: Annotated[Path, typer.Option(help="Where to draw the result: .png, .svg or .pdf.")] = Path("bench.png"),
    save: Annotated[bool, typer.Option("--save", help="Set the base model's chunk_tokens_per_s.")] = False,
    base_url: Annotated[str | None, typer.Option(help="Test another OpenAI-compatible server.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds that server's key.")] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="How many serve it. By default, as it says, or 1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure an endpoint's throughput and latency at rising concurrency."""
    import asyncio

    from submeter.loadtest import client, sweep, workloads
    from submeter.loadtest.dataset import read_conversations
    from submeter.loadtest.plot import draw

    for wrong, advice in (
        (dataset and input_tokens, "A dataset's prompts have their own lengths. Leave out --input-tokens."),
        (column and not dataset, "--column needs --dataset."),
        (api_key_env and not base_url, "--api-key-env needs --base-url. Give a Submeter key in SUBMETER_KEY."),
        (save and base_url, "--save changes a Submeter model. Leave out --base-url, and test one of its endpoints."),
        (base_load > (peak_load or 0), "Give a --peak-load of at least --base-load."),
        (plot.suffix.lower() not in (".png", ".svg", ".pdf"), "End --plot with .png, .svg or .pdf."),
        (not plot.parent.is_dir(), f"There is no folder {plot.parent} for the plot. Create it."),
    ):
        if wrong:
            raise InvalidRequest(advice)
    steps, target = _concurrencies(concurrency), _target(context, endpoint, base_url, api_key_env)
    conversations = read_conversations(read_rows(dataset), column) if dataset else None
    model = Client(context).call("GET", "v1", "models", endpoint)["model"] if save else None
    if model:  # A key that may not save should hear so before the test.
        Client(context).call("PATCH", "admin", "models", model, body={})
    levels: list[Level] = []

    async def measure() -> None:
        async with client.Client.open(target) as caller:
            if conversations:
                send = await workloads.of_dataset(caller, conversations, output_tokens)
            else:
                send = await workloads.of_size(caller, input_tokens or STANDARD[0], output_tokens)
            async for level in sweep.sweep(caller, send, steps, seconds, replicas):
                levels.append(level)
                print(f"{level.concurrency} at once: {level.total_tokens_per_s:,.0f} tokens/s", file=sys.stderr)

    try:
        asyncio.run(measure())
    finally:  # What was measured before an error is still worth having.
        if levels and not as_json:
            _print_levels(levels)
    chosen = sweep.balanced(levels)
    chunk, sizes = (
        chosen.chunk_tokens_per_s,
        f"{chosen.mean_input_tokens:,.0f} in, {chosen.mean_output_tokens:,.0f} out",
    )
    unit = 1 if load_unit is LoadUnit.TOKENS else (chosen.mean_input_tokens + chosen.mean_output_tokens) / 60
    band = None if peak_load is None else sweep.band(chunk, base_load * unit, peak_load * unit)
    notes, resized = _notes(levels, chosen), len({level.replicas for level in levels}) > 1
    draw(plot, f"{endpoint}: tokens per request, {sizes}", levels, chosen)
    if as_json:
        result = {"concurrency": chosen.concurrency, "chunk_tokens_per_s": chunk, "throughput": band, "notes": notes}
        print_json({"endpoint": endpoint, "levels": list(map(asdict, levels)), **result, "plot": str(plot)})
    else:
        print(f"\nBalanced at {chosen.concurrency} at once, with {sizes}. A chunk (one replica) is {chunk:,} tokens/s.")
        if band:
            print(f"For that load, {band['min'] // chunk} to {band['max'] // chunk} chunks:", end=" ")
            print(f"throughput: {{min: {band['min']}, max: {band['max']}}}")
        print(*notes, f"The plot is in {plot}.", sep="\n")
    if model and resized:
        raise InvalidRequest("Nothing was saved, as the cluster changed size. Fix its size, and run this again.")
    if model:
        Client(context).call("PATCH", "admin", "models", model, body={"chunk_tokens_per_s": chunk})
        print(f"Saved chunk_tokens_per_s {chunk} on the model {model}.", file=sys.stderr)


def _concurrencies(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not all(re.fullmatch(r"\d{1,4}", part) and 1 <= int(part) <= _MAX_CONCURRENCY for part in parts):
        raise InvalidRequest(f"--concurrency takes numbers from 1 to {_MAX_CONCURRENCY}, such as 1,4,16.")
    return list(map(int, parts))


def _target(context: typer.Context, endpoint: str, base_url: str | None, api_key_env: str | None) -> Target:
    """Submeter's keys never go to `base_url`."""
    from submeter.loadtest.client import Target

    settings = Settings.read(context.obj.data_dir)
    if not base_url:
        url, key = settings.connection(context.obj.url, context.obj.key)
        return Target(f"{url}/v1", endpoint, key)
    if not (match := re.fullmatch(r"https?://[^/]+(/.+)?", base_url.rstrip("/"))):
        raise InvalidRequest("--base-url looks like http://127.0.0.1:8001/v1.")
    key = settings.environment.get(api_key_env or "", "").strip()
    if api_key_env and not key:
        raise InvalidRequest("The variable that --api-key-env names is not set. Put the key in it.")
    return Target(match[0] if match[1] else f"{match[0]}/v1", endpoint, key)


def _notes(levels: list[Level], chosen: Level) -> list[str]:
    sizes = zip((chosen.mean_input_tokens, chosen.mean_output_tokens), STANDARD, strict=True)
    notes = {
        "A standard chunk is measured with 2,048 in and 256 out. This one holds for traffic like the test's.": any(
            abs(size / standard - 1) > 0.1 for size, standard in sizes
        ),
        "The balance lies at the highest concurrency tried, so a higher one may give more.": chosen is levels[-1],
    }
    return [note for note, applies in notes.items() if applies]


def _print_levels(levels: list[Level]) -> None:
    def pair(median: float | None, tail: float | None, scale: int = 1) -> str | None:
        return None if median is None or tail is None else f"{median * scale:,.2f} / {tail * scale:,.2f}"

    rows = [
        {
            "at once": level.concurrency,
            "replicas": level.replicas,
            "requests": level.requests,
            "input/s": round(level.input_tokens_per_s),
            "output/s": round(level.output_tokens_per_s),
            "total/s": round(level.total_tokens_per_s),
            "first token s": pair(level.first_token_p50_s, level.first_token_p95_s),
            "per token ms": pair(level.per_token_p50_s, level.per_token_p95_s, 1000),
            "request s": pair(level.latency_p50_s, level.latency_p95_s),
        }
        for level in levels
    ]
    print("Rates are in tokens. Times are median / p95.")
    print_rows(rows, rows[0])
