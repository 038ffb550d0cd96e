"""Draws throughput against the number of adapters, and latency against offered load."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from loadtests.results import LORAMUX, Measurement, Results
from loadtests.scenarios.base import PEERS

COLOURS = {system: f"C{index}" for index, system in enumerate((LORAMUX, *PEERS))}


def draw_adapters(axes: Axes, system: str, measurements: list[Measurement]) -> None:
    points = sorted((m.case.adapters, m.summary.requests_per_second) for m in measurements if m.case)
    axes.plot(*zip(*points, strict=True), "o-", color=COLOURS[system], label=system)
    axes.set(xscale="log", xlabel="adapters, uniform", ylabel="requests/s", title="Banking77, 64 in flight")
    axes.set_ylim(bottom=0, auto=None)


def draw_offered_load(axes: Axes, system: str, measurements: list[Measurement]) -> None:
    points = [(m.case.rate, m.summary.latency) for m in measurements if m.case and m.summary.latency]
    rates, colour = [rate for rate, _ in points], COLOURS[system]
    axes.plot(rates, [latency.p50 for _, latency in points], "o-", color=colour, label=f"{system} p50")
    axes.plot(rates, [latency.p99 for _, latency in points], "x:", color=colour, label=f"{system} p99")
    axes.set(
        yscale="log", xlabel="offered requests/s", ylabel="latency, ms", title="Banking77, Poisson arrivals"
    )
    axes.yaxis.set_major_formatter(ScalarFormatter())


def draw(results: Results, folder: Path) -> None:
    for name, draw_series in (("adapters", draw_adapters), ("offered-load", draw_offered_load)):
        if series := results.series(f"{name}/"):
            figure = Figure(figsize=(7, 4.2), layout="constrained")
            axes = figure.subplots()
            for system, measurements in series.items():
                draw_series(axes, system, measurements)
            axes.grid(alpha=0.3)
            axes.legend()
            figure.savefig(folder / f"{name}.png", dpi=130)
