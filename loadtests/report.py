"""Writes a run as Markdown tables and as JSON."""

import dataclasses
import json
from collections.abc import Iterable, Sequence

from loadtests.options import Options
from loadtests.results import Measurement, Results, Row
from loadtests.scenarios import SCENARIOS
from loadtests.stats import Percentiles


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def target_rows(options: Options, results: Results) -> list[Row]:
    rows = []
    for name, scenario in SCENARIOS.items():
        if name in options.scenarios:
            finished = name in results.finished
            rows += scenario.rows(results) if finished else [Row(f"{name}: {scenario.about}", "", "")]
    return rows


def target_cells(row: Row) -> list[str]:
    ratio = "" if row.ratio is None else row.ratio_format.format(row.ratio)
    return [row.work, row.target_text, row.measured, ratio, row.verdict]


def spread(times: Percentiles | None) -> str:
    return f"{times.p50:,.1f} / {times.p95:,.1f} / {times.p99:,.1f}" if times else ""


def load_cells(measurement: Measurement) -> list[str]:
    summary = measurement.summary
    rates = summary.requests_per_second_by_repeat
    extremes = f" ({min(rates):,.1f} to {max(rates):,.1f})" if len(rates) > 1 else ""
    return [
        measurement.name,
        measurement.system,
        f"{summary.requests_per_second:,.1f}{extremes}",
        f"{summary.generated_tokens_per_second:,.1f}" if summary.generated_tokens_per_second else "",
        spread(summary.latency),
        spread(summary.time_to_first_token),
        spread(summary.time_between_tokens),
        ", ".join(f"{count:,} {outcome}" for outcome, count in summary.outcomes.items()),
    ]


def targets(options: Options, results: Results) -> str:
    settings = (
        f"Decoder {options.decoder}; quantization `{options.quantization}`; {options.repeats} × {options.seconds:g} s "
        f"after {options.warm_up:g} s of warm-up."
    )
    rows = map(target_cells, target_rows(options, results))
    parts = [
        f"{results.hardware} {settings}",
        table(["work", "target", "measured", "ratio", "verdict"], rows),
    ]
    return "\n\n".join(parts + [f"Did not finish: {failure}" for failure in results.failures])


def write(options: Options, results: Results) -> None:
    header = [
        "load",
        "system",
        "requests/s",
        "tokens/s",
        "latency",
        "first token",
        "between tokens",
        "answers",
    ]
    loads = table(header, map(load_cells, sorted(results.measurements, key=lambda item: item.name)))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text(
        f"## Targets\n\n{targets(options, results)}\n\n"
        f"## Every load\n\nTimes are p50 / p95 / p99, in ms.\n\n{loads}\n",
        encoding="utf-8",
    )
    rows = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in target_rows(options, results)]
    content = {"options": dataclasses.asdict(options), "targets": rows} | dataclasses.asdict(results)
    (options.out / "results.json").write_text(json.dumps(content, indent=1, default=str))
