"""Throughput against latency, as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from submeter.loadtest.sweep import Level


def draw(path: Path, title: str, levels: Sequence[Level], chosen: Level) -> None:
    figure = Figure(figsize=(11, 4.5), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {"latency": "Whole request", "first_token": "Time to first token"}
    rates = [level.total_tokens_per_s for level in levels]
    for place, (measure, label) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place)
        medians, tails = ([getattr(level, f"{measure}_{cut}_s") for level in levels] for cut in ("p50", "p95"))
        axes.plot(medians, rates, "o-", label="median, labelled with concurrency")
        axes.plot(tails, rates, ".--", color="grey", label="p95", zorder=1)
        for level, median, rate in zip(levels, medians, rates, strict=True):
            axes.annotate(str(level.concurrency), (median, rate), xytext=(9, -15), textcoords="offset points")
            if level is chosen:
                axes.plot(median, rate, "o", markersize=14, fillstyle="none", color="tab:red", label="balanced")
        axes.set(xlabel=f"{label} (s)", ylabel="Input + output tokens/s")
        axes.set(xlim=(0, 1.1 * max(tails)), ylim=(0, 1.15 * max(rates)))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path)
