"""`loramux adapters gate`, and waiting for a gate's verdict."""

import time
from pathlib import Path
from typing import Annotated, Any

from rich.progress import MofNCompleteColumn
from typer import Option

from loramux.cli import options, tasks, terminal
from loramux.cli.changes import print_deleted
from loramux.cli.client import Client, RequestFailed, route
from loramux.cli.evaluate import only_task, spelled_for
from loramux.cli.releases import main_version
from loramux.datafiles import ReadOptions
from loramux.datafiles.cases import Case, cases_of
from loramux.datafiles.examples import ScoredTask, read_as_written
from loramux.datafiles.measures import labels_for
from loramux.errors import InvalidInput, NotFound

_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 300  # how long a server may be away, as for a restart, while a verdict is awaited


def gate(
    name: options.AdapterName,
    data: Annotated[
        Path | None, Option(help="A labelled file, as `eval` reads. Default the gate's own.")
    ] = None,
    min_score: Annotated[float | None, Option(min=0, max=1, help="The lowest score that passes.")] = None,
    max_drop: Annotated[
        float | None, Option(min=0, max=1, help="How far below the live version's score it may be.")
    ] = None,
    task: Annotated[
        ScoredTask | None, Option("--task", metavar="TASK", help="When the adapter can do several.")
    ] = None,
    parameter: options.Parameter = None,
    delete: Annotated[bool, Option("--delete", help="Remove the gate, and erase its examples.")] = False,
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
    """Have new versions scored on labelled examples before they get traffic. With no options, show the gate."""
    given = {"task": task, "min_score": min_score, "max_drop": max_drop}
    changes: dict[str, Any] = {field: value for field, value in given.items() if value is not None}
    if parameter:
        changes["parameters"] = tasks.parse_parameters(parameter)
    path = route("adapters", name, "gate")
    with Client(url, key) as client:
        if delete:
            if data or changes:
                raise InvalidInput("--delete takes no other option of a gate.")
            client.call("DELETE", path)
            print_deleted(f"the gate of {name}", as_json)
            return
        adapter = client.call("GET", route("adapters", name))
        if data:
            reading = options.read_options(
                text_column, pair_column, label_column, file_format, encoding, sheet, no_header
            )
            # New examples must not quietly lift the bounds.
            kept = client.call("GET", path) if adapter["gate"] else {}
            shown = client.call(
                "PUT", path, kept | changes | _read(adapter, task, data, reading, skip_bad_rows)
            )
        else:
            shown = client.call("GET", path)
            shown = client.call("PUT", path, shown | changes) if changes else shown
    if shown["min_score"] is None and shown["max_drop"] is None:
        terminal.notice("With neither --min-score nor --max-drop, every version that can be scored passes.")
    if as_json:
        terminal.print_json(shown)
    else:
        bounds = {
            field: "none" if shown[field] is None else shown[field] for field in ("min_score", "max_drop")
        }
        terminal.print_fields(
            {"task": shown["task"], "examples": len(shown["examples"])} | bounds | shown["parameters"]
        )


def _read(
    adapter: dict[str, Any], task: ScoredTask | None, data: Path, reading: ReadOptions, skip_bad_rows: bool
) -> dict[str, Any]:
    name, version = adapter["name"], main_version(adapter)
    task = task or (adapter["gate"] or {}).get("task") or only_task(name, version["tasks"])
    known = labels_for(task, version["labels"]) if task in version["tasks"] else []
    cases = cases_of(task, spelled_for(name, known, read_as_written(data, task, reading, skip_bad_rows)))
    if cases and cases[0].expected is None:
        raise InvalidInput(
            f"{data.name} has no answers, and a gate needs them. Name their column with --label-column."
        )
    return {
        "task": task,
        "examples": [{"inputs": case.input, "expected": _expected(task, case)} for case in cases],
    }


def _expected(task: str, case: Case) -> Any:
    if task == "token-classification":
        return [{"entity_group": kind, "start": start, "end": end} for kind, start, end in case.expected]
    return case.expected


def await_verdict(client: Client, version: dict[str, Any]) -> dict[str, Any]:
    """The upload's answer, with its `evaluation` and `traffic` as they are once the scoring has ended."""
    model, answered_at = f"{version['name']}@{version['version']}", time.monotonic()
    if not terminal.draws_progress():
        terminal.log(f"Scoring {model} on {terminal.count(version['evaluation']['total'], 'example')}.")
    with terminal.progress(MofNCompleteColumn()) as progress:
        bar = progress.add_task(f"Scoring {model}")
        while version["evaluation"]["state"] == "running":
            progress.update(
                bar, completed=version["evaluation"]["scored"], total=version["evaluation"]["total"]
            )
            time.sleep(_POLL_SECONDS)
            try:
                adapter = client.call("GET", route("adapters", version["name"]))
            except RequestFailed as failure:
                if (
                    failure.status in (None, 502, 503, 504)
                    and time.monotonic() < answered_at + _OUTAGE_SECONDS
                ):
                    continue
                raise
            now = next((each for each in adapter["versions"] if each["version"] == version["version"]), None)
            if not (now and now["evaluation"]):
                raise NotFound(f"{model} has no verdict: it, or the gate, was deleted meanwhile.")
            version, answered_at = now | {"traffic": adapter["traffic"]}, time.monotonic()
    return version


def print_verdict(version: dict[str, Any]) -> None:
    model, evaluation = f"{version['name']}@{version['version']}", version["evaluation"]
    if evaluation["state"] == "running":
        terminal.say(f"{model} is being scored: {evaluation['scored']:,} of {evaluation['total']:,}.")
        return
    scores = "" if evaluation["score"] is None else f": {evaluation['metric']} {evaluation['score']:.4f}"
    if evaluation["live_score"] is not None:
        scores += f", against {evaluation['live_score']:.4f} for version {evaluation['live_version']}"
    terminal.say(f"{model} {evaluation['state']} its gate{scores}. {evaluation['reason'] or ''}".strip())


def print_regressions(evaluation: dict[str, Any]) -> None:
    if not evaluation["regressions"]:
        return
    count, shown = evaluation["regression_count"], len(evaluation["regressions"])
    first = f" The first {shown}:" if shown < count else ""
    terminal.say(f"It newly gets {terminal.count(count, 'example')} wrong.{first}")
    terminal.print_table(
        ["input", "expected", "answer"],
        ([each["inputs"][:80], each["expected"], each["answer"]] for each in evaluation["regressions"]),
    )
