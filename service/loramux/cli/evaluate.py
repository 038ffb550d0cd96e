"""`loramux eval`: scores a served model on a labelled file."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.progress import MofNCompleteColumn
from typer import Argument, Option

from loramux.cli import options, tasks, terminal
from loramux.cli.batches import Job, Sender
from loramux.cli.client import Client, RequestFailed, route
from loramux.datafiles.cases import Case, cases_of
from loramux.datafiles.examples import (
    LabelledTask,
    ScoredTask,
    TaggedSentence,
    in_one_spelling,
    labels_in,
    read_as_written,
)
from loramux.datafiles.measures import Measure, labels_for, measure_for
from loramux.datafiles.scores import Scores
from loramux.datafiles.tags import kinds_of
from loramux.errors import InvalidInput

_ROWS_SHOWN = 20
_TAGS_SHOWN = 40


def evaluate(
    model: Annotated[str, Argument(help="A base, an adapter or adapter@version.")],
    data: Annotated[Path, Option(help="A labelled file.")],
    task: Annotated[
        ScoredTask | None, Option("--task", metavar="TASK", help="When the model can do several.")
    ] = None,
    against: Annotated[str | None, Option(help="Another model to compare with, row by row.")] = None,
    at_least: Annotated[
        list[str] | None,
        Option(
            "--min", metavar="[MEASURE=]SCORE", help="Exit with 3 if the score is lower. May be repeated."
        ),
    ] = None,
    at_most: Annotated[
        list[str] | None, Option("--max", metavar="[MEASURE=]SCORE", help="The same, for perplexity.")
    ] = None,
    parameter: options.Parameter = None,
    concurrency: options.Concurrency = 8,
    retry_seconds: options.RetrySeconds = 120,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    label_column: options.LabelColumn = None,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    skip_bad_rows: options.SkipBadRows = False,
    url: options.Url = options.DEFAULT_URL,
    key: options.Key = None,
    as_json: options.Json = False,
) -> None:
    """Score a served model on a labelled file."""
    bounds = [_bound("--min", text) for text in at_least or []] + [
        _bound("--max", text) for text in at_most or []
    ]
    reading = options.read_options(
        text_column, pair_column, label_column, file_format, encoding, sheet, no_header
    )
    with Client(url, key) as client:
        names = [model] if against is None else [model, against]
        versions = [_only_version(client, name) for name in names]
        descriptions = [client.call("GET", route("models", version)) for version in versions]
        task = task or only_task(model, descriptions[0]["tasks"])
        written = read_as_written(data, task, reading, skip_bad_rows)
        # Each model has its own spelling of the labels, and so its own cases.
        spelled = [
            spelled_for(name, labels_for(task, description["labels"]), written)
            for name, description in zip(names, descriptions, strict=True)
        ]
        cases = [cases_of(task, examples) for examples in spelled]
        by_word = task == "token-classification" and spelled[0][0].tags_every_word
        measure = measure_for(task, cases[0], by_word)
        parameters = measure.parameters | tasks.parse_parameters(parameter)
        senders = [
            Sender(client, task, version, parameters, retry_seconds, pins=False) for version in versions
        ]
        runs = [
            _ask(sender, own, concurrency, skip_bad_rows) for sender, own in zip(senders, cases, strict=True)
        ]

    # Both models are scored on the same rows.
    rows = [jobs for jobs in zip(*runs, strict=True) if not any(job.problem for job in jobs)]
    if not rows:
        raise InvalidInput(f"No row of {data.name} was answered.")
    summaries = [
        _summary(sender.model, measure, [jobs[at] for jobs in rows]) for at, sender in enumerate(senders)
    ]
    missed = [complaint for bound in bounds if (complaint := _missed(*bound, summaries[0]["scores"]))]
    report = {"task": task, "examples": len(rows), **summaries[0], "passed": not missed}
    if against is not None:
        report |= {"against": summaries[1], "changes": _changes(measure, rows)}

    if as_json:
        terminal.print_json(report)
    else:
        _print_report(report, summaries)
    if missed:
        terminal.error(" ".join(missed))
        raise typer.Exit(terminal.BOUND_MISSED)


def _only_version(client: Client, model: str) -> str:
    """`name@version` for an adapter whose traffic the key may read. For any other, `_ask` sees who answers."""
    if "@" in model or client.call("GET", route("models", model))["kind"] == "base":
        return model
    try:
        traffic = client.call("GET", route("adapters", model))["traffic"]
    except RequestFailed as failure:
        if failure.status == 403:
            return model
        raise
    live = [f"{model}@{version}" for version, share in traffic.items() if share]
    if len(live) > 1:
        raise _split(live)
    return live[0] if live else model


def _split(versions: Iterable[str]) -> InvalidInput:
    first, *others = sorted(versions)
    return InvalidInput(
        f"Traffic is split between {first} and {' and '.join(others)}. Name the version to score, "
        f"or compare two: {others[0]} --against {first}."
    )


def only_task(model: str, served: list[str]) -> Any:
    """What the model was made for. Most can also give vectors, and some can do more on the side."""
    fitting = [task for task in served if task in (*get_args(LabelledTask), "question-answering")]
    fitting = fitting or [task for task in served if task in get_args(ScoredTask)]
    if len(fitting) != 1:
        raise InvalidInput(
            f"{model} does {', '.join(served) or 'nothing until it has loaded'}. Choose with --task."
        )
    return fitting[0]


def spelled_for(model: str, known: Sequence[str], written: list[Any]) -> list[Any]:
    """The examples, with their labels as the model spells them."""
    examples = in_one_spelling(written, known, terminal.notice)
    _check_labels(model, known, examples)
    return examples


def _check_labels(model: str, known: Sequence[str], examples: Sequence[Any]) -> None:
    """Labels that are spelled another way would give a low score that says nothing about the model."""
    wanted = set(labels_in(examples))
    if not (known and wanted):
        return
    if isinstance(examples[0], TaggedSentence):
        kinds, own = sorted({examples[0].scheme.read(tag)[1] for tag in wanted}), kinds_of(known)
        if lacking := [kind for kind in kinds if kind not in own]:
            found, given = (terminal.first_few(names, _TAGS_SHOWN) for names in (sorted(wanted), known))
            raise InvalidInput(
                f"{model} cannot give {terminal.first_few(lacking)}. The file's tags are {found}, and the model's "
                f"are {given}. Rename the file's, check --label-column, or push the adapter with --labels."
            )
        return
    unknown = sorted(wanted - set(known))
    if unknown and len(unknown) == len(wanted):
        raise InvalidInput(
            f"The file's labels ({terminal.first_few(unknown, 4)}) are not those of {model} "
            f"({terminal.first_few(known, 4)}). Check --label-column, or push the adapter with --labels."
        )
    if unknown:
        terminal.notice(
            f"{model} lacks these labels, so their rows count as wrong: {terminal.first_few(unknown)}."
        )


def _ask(sender: Sender, cases: list[Case], concurrency: int, skip_bad_rows: bool) -> list[Job[Case]]:
    jobs = []
    with terminal.progress(MofNCompleteColumn()) as progress:
        bar = progress.add_task(terminal.harmless(sender.model), total=len(cases))
        # One example in a request, so that the latency is what one caller would see.
        for job in sender.send((Job(case, case.input) for case in cases), 1, concurrency):
            if len(sender.versions) > 1:
                raise _split(sender.versions)
            if job.problem:
                complaint = f"{sender.model} refuses row {job.source.row}: {job.problem}"
                if not skip_bad_rows:
                    raise InvalidInput(f"{complaint} To go on without it, pass --skip-bad-rows.")
                terminal.notice(complaint)
            jobs.append(job)
            progress.advance(bar)
    return jobs


def _summary(model: str, measure: Measure, jobs: list[Job[Case]]) -> dict[str, Any]:
    scores = measure.score([job.source for job in jobs], [measure.prediction(job.result) for job in jobs])
    seconds = sorted(job.seconds for job in jobs)
    latency = {
        f"p{percent}": 1000 * seconds[math.ceil(percent * len(seconds) / 100) - 1] for percent in (50, 95)
    }
    return {"model": model, "scores": scores, "latency_ms": latency}


def _changes(measure: Measure, rows: list[tuple[Job[Case], ...]]) -> list[dict[str, Any]]:
    """The rows whose answers differ, those that got worse first."""
    changes = []
    for jobs in rows:
        case, predictions = jobs[0].source, [measure.prediction(job.result) for job in jobs]
        now, before = (measure.show(case, prediction) for prediction in predictions)
        if now == before:
            continue
        (name, score), (_, other) = (
            next(iter(measure.score([job.source], [one]).items()))
            for job, one in zip(jobs, predictions, strict=True)
        )
        gain = other - score if name == "perplexity" else score - other
        changes.append(
            {
                "row": case.row,
                "input": case.input,
                "expected": measure.show(case, case.expected),
                "answer": now,
                "against": before,
                "change": "worse" if gain < 0 else "better" if gain > 0 else "neither",
            }
        )
    return sorted(changes, key=lambda change: ("worse", "better", "neither").index(change["change"]))


def _bound(flag: str, text: str) -> tuple[str, str, float]:
    name, _, number = text.rpartition("=")
    try:
        value = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (flag == "--min" and value > 1):
        raise InvalidInput(f"{flag} takes a score such as 0.9, 90% or macro_f1=0.9, and not {text!r}.")
    return flag, name, value


def _missed(flag: str, name: str, bound: float, scores: Scores) -> str | None:
    name = name or next(iter(scores))
    if name not in scores:
        raise InvalidInput(f"{flag} names {name!r}, and the measures here are {', '.join(scores)}.")
    if (name == "perplexity") != (flag == "--max"):
        raise InvalidInput(
            f"Use --max for perplexity, where lower is better, and --min for the rest. This is {name}."
        )
    if scores[name] < bound if flag == "--min" else scores[name] > bound:
        return f"{name} is {scores[name]:.6g}, and {flag} is {bound:g}."
    return None


def _print_report(report: dict[str, Any], summaries: list[dict[str, Any]]) -> None:
    rows = [[name, *(summary["scores"][name] for summary in summaries)] for name in report["scores"]]
    for name in report["latency_ms"]:
        rows.append([f"latency {name}", *(f"{summary['latency_ms'][name]:.1f} ms" for summary in summaries)])
    models = [summary["model"] for summary in summaries]
    terminal.print_table([terminal.count(report["examples"], "example"), *models], rows)
    if "changes" not in report:
        return
    changes = report["changes"]
    better, worse = (sum(change["change"] == kind for change in changes) for kind in ("better", "worse"))
    terminal.say(f"\n{terminal.count(len(changes), 'answer')} changed: {better:,} better, {worse:,} worse.")
    if changes:
        terminal.print_table(
            ["row", "input", "expected", *models, "change"],
            (
                list((change | {"input": str(change["input"])[:80]}).values())
                for change in changes[:_ROWS_SHOWN]
            ),
        )
    if len(changes) > _ROWS_SHOWN:
        terminal.say("--json lists them all.")
