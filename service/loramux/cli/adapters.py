"""`loramux adapters`."""

import json
import math
import re
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import DownloadColumn
from typer import Argument, Option

from loramux import uploads
from loramux.cli import changes, gates, releases, terminal
from loramux.cli.client import Client, route
from loramux.cli.options import DEFAULT_URL, AdapterName, Json, Key, Labels, Overwrite, Url, Yes, label_names
from loramux.cli.sources import MAX_UNPACKED_BYTES, any_adapter
from loramux.errors import InvalidInput

app = typer.Typer(no_args_is_help=True, help="Upload, blend, release and delete your adapters.")

Model = Annotated[str, Argument(metavar="NAME[@VERSION]", help="An adapter, or one version of it.")]
Activate = Annotated[
    bool | None, Option(help="Give it all traffic.", show_default="yes, unless a note says why not")
]
Wait = Annotated[
    bool, Option(help="If the adapter has a gate, wait for the verdict. A failure exits with 3.")
]


@app.command()
def push(
    name: AdapterName,
    source: Annotated[str, Argument(help="A folder, a zip or tar, or a Hub id such as owner/name.")],
    base: Annotated[str, Option(help="The server's name for the base, such as bert.")],
    labels: Labels = None,
    task: Annotated[str | None, Option(help="Which task the head is for, when the files do not say.")] = None,
    activate: Activate = None,
    wait: Wait = True,
    allow_other_base: Annotated[
        bool, Option("--allow-other-base", help="Accept it though it names another checkpoint as its base.")
    ] = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Upload a new version of an adapter."""
    path, names = route("adapters", name, "versions"), label_names(labels)
    fields = {"task": task, "labels": json.dumps(names) if names is not None else None}
    query = {"base": base} if activate is None else {"base": base, "activate": json.dumps(activate)}
    if allow_other_base:
        query["allow_other_base"] = "true"
    with Client(url, key) as client, ExitStack() as stack:
        # A wrong address or key shows now. In the middle of an upload it looks like a broken connection.
        client.call("GET", route("adapters"), params={"page_size": 1})
        files = stack.enter_context(any_adapter(source))
        progress = stack.enter_context(terminal.progress(DownloadColumn()))
        parts = [
            ("files", (file_name, stack.enter_context(progress.open(file, "rb", description=file_name))))
            for file_name, file in files.items()
        ]
        data = {field: value for field, value in fields.items() if value is not None}
        version, response = client.exchange("POST", path, params=query, data=data, files=parts)
        stack.close()
        _report_added(client, version, "Pushed" if response.status_code == 201 else None, wait, as_json)


@app.command()
def blend(
    name: AdapterName,
    sources: Annotated[
        list[str], Argument(metavar="NAME[@VERSION]=WEIGHT...", help="Such as `tone@2=0.7 legal=0.3`.")
    ],
    activate: Activate = None,
    wait: Wait = True,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Add a version that is a weighted sum of LoRA versions on one base."""
    weights: dict[str, float] = {}
    for source in sources:
        model, weight = _model_and_weight(source)
        if model in weights:
            raise InvalidInput(f"{model} is named twice.")
        weights[model] = weight
    path, query = route("adapters", name, "blends"), {} if activate is None else {"activate": activate}
    with Client(url, key) as client:
        version, response = client.exchange("POST", path, {"sources": weights}, params=query)
        _report_added(client, version, "Blended" if response.status_code == 201 else None, wait, as_json)


@app.command("list")
def list_adapters(url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False) -> None:
    """List your adapters."""
    with Client(url, key) as client:
        adapters = list(client.items(route("adapters")))
    if as_json:
        terminal.print_json(adapters)
        return
    rows = []
    for adapter in adapters:
        main = releases.main_version(adapter)
        rows.append(
            [
                adapter["name"],
                main["base"],
                main["tasks"],
                len(adapter["versions"]),
                _states(adapter["versions"]),
                releases.describe_traffic(adapter["traffic"]),
            ]
        )
    terminal.print_table(["name", "base", "tasks", "versions", "state", "traffic"], rows)


@app.command()
def show(name: AdapterName, url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False) -> None:
    """Show an adapter's versions and traffic."""
    with Client(url, key) as client:
        adapter = client.call("GET", route("adapters", name))
    if as_json:
        terminal.print_json(adapter)
        return
    terminal.print_table(
        ["version", "state", "traffic", "base", "method", "tasks", "labels", "size", "created"],
        (
            [
                version["version"],
                version.get("state"),
                f"{adapter['traffic'].get(str(version['version']), 0)}%",
                version["base"],
                version["method"],
                version["tasks"],
                terminal.first_few(version["labels"], 4),
                terminal.size(version["size_bytes"]),
                terminal.moment(version["created_at"]),
            ]
            for version in adapter["versions"]
        ),
    )
    releases.print_watching(adapter)
    for version in adapter["versions"]:
        if version["evaluation"]:
            gates.print_verdict(version)
        if version.get("sources"):
            terminal.say(f"{name}@{version['version']} is a blend of {_sources(version)}.")
        for notice in version["notices"]:
            terminal.notice(f"{name}@{version['version']}: {notice}")
    if newest := adapter["versions"][-1]["evaluation"]:
        gates.print_regressions(newest)


@app.command()
def pull(
    model: Model,
    out: Annotated[Path | None, Option(help="The folder to write.", show_default="NAME-VERSION")] = None,
    overwrite: Overwrite = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Download a version in the format that it was pushed in. By default, the one with the most traffic."""
    name, number = _name_and_version(model)
    with Client(url, key) as client:
        if number is None:
            number = releases.main_version(client.call("GET", route("adapters", name)))["version"]
        path, out = route("adapters", name, "versions", number, "archive"), out or Path(f"{name}-{number}")
        if not overwrite and any((out / file).exists() for file in uploads.ADAPTER_FILE_NAMES):
            raise InvalidInput(
                f"{out} already holds an adapter or a model. Name another --out, or pass --overwrite."
            )
        with client.stream("GET", path) as response, terminal.progress(DownloadColumn()) as progress:
            bar = progress.add_task(
                f"{name}@{number}", total=int(response.headers.get("content-length", 0)) or None
            )
            out.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=out) as scratch:
                archive = Path(scratch, "download.zip")
                with archive.open("wb") as file:
                    for chunk in response.iter_bytes():
                        progress.advance(bar, file.write(chunk))
                uploads.unpack(archive, Path(scratch), MAX_UNPACKED_BYTES)
                uploads.replace_adapter(Path(scratch), out)
    if as_json:
        terminal.print_json({"name": name, "version": number, "out": str(out)})
    else:
        terminal.say(f"Saved {name}@{number} in {out}.")


app.command("route")(releases.set_traffic)
app.command()(releases.rollback)
app.command()(gates.gate)
app.command()(releases.stats)


@app.command()
def history(
    name: AdapterName,
    limit: changes.Limit = 50,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Show who changed an adapter, and when."""
    with Client(url, key) as client:
        changes.print_history(client, route("adapters", name, "history"), limit, as_json)


@app.command()
def delete(
    model: Model, yes: Yes = False, url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False
) -> None:
    """Delete an adapter with all its versions, or one version that has no traffic."""
    name, number = _name_and_version(model)
    path = route("adapters", name) if number is None else route("adapters", name, "versions", number)
    changes.confirm(f"Delete {model}{' with all its versions' if number is None else ''}?", yes)
    with Client(url, key) as client:
        client.call("DELETE", path)
    changes.print_deleted(model, as_json)


def _name_and_version(model: str) -> tuple[str, int | None]:
    name, at, number = model.partition("@")
    if at and not re.fullmatch("[0-9]+", number):
        raise InvalidInput(f"In {model!r}, the version after @ must be a number.")
    return name, int(number) if at else None


def _model_and_weight(source: str) -> tuple[str, float]:
    model, _, weight = source.partition("=")
    with suppress(ValueError):
        if model and math.isfinite(float(weight)):
            return model, float(weight)
    raise InvalidInput(f"{source!r} is not an adapter with a finite weight, such as tone@2=0.7.")


def _states(versions: list[dict[str, Any]]) -> str:
    missing = [f"@{version['version']}" for version in versions if version.get("state") == "missing"]
    return f"missing {terminal.first_few(missing, 4)}" if missing else "ready"


def _sources(version: dict[str, Any]) -> str:
    return " ".join(f"{model}={weight}" for model, weight in version["sources"].items())


def _report_added(
    client: Client, version: dict[str, Any], verb: str | None, wait: bool, as_json: bool
) -> None:
    """`verb` is None if the adapter already had this version."""
    scoring = wait and (version["evaluation"] or {}).get("state") == "running"
    if scoring:
        version = gates.await_verdict(client, version)
    for notice in version["notices"]:
        terminal.notice(notice)
    if as_json:
        terminal.print_json(version)
    else:
        terminal.say(
            f"{verb or 'The same content is already there as'} {version['name']}@{version['version']}."
        )
        shown = {field: version[field] for field in ("base", "method", "tasks")}
        if version["labels"]:
            shown["labels"] = terminal.first_few(version["labels"])
        if version["sources"]:
            shown["sources"] = _sources(version)
        terminal.print_fields(shown | {"traffic": releases.describe_traffic(version["traffic"])})
        if scoring:
            gates.print_verdict(version)
            gates.print_regressions(version["evaluation"])
    if scoring and version["evaluation"]["state"] == "failed":
        raise typer.Exit(terminal.BOUND_MISSED)
