"""`loramux run` and `loramux models`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from loramux.charsets import encoding_of
from loramux.cli import options, tasks, terminal
from loramux.cli.batches import Sender
from loramux.cli.client import Client, route
from loramux.cli.labelling import Labelling, label_file
from loramux.cli.tasks import TASKS, Parameters, TaskName
from loramux.errors import InvalidInput

_FILES = "Labelling a file"


def run(
    task: Annotated[TaskName, Argument(metavar="TASK", help=f"One of {', '.join(TASKS)}.")],
    model: Annotated[str, Argument(help="A base, an adapter or adapter@version.")],
    text: Annotated[str | None, Argument(help="The text or question. `-` reads standard input.")] = None,
    pair: Annotated[
        str | None, Option("--pair", "--context", help="The second text, or the context.")
    ] = None,
    labels: Annotated[str | None, Option(help="The candidates for zero-shot-classification: a,b,c.")] = None,
    chat: Annotated[bool, Option("--chat", help="Generate an answer through the chat template.")] = False,
    top_k: Annotated[int | None, Option(help="The `top_k` parameter.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest answer, in tokens.")] = None,
    parameter: options.Parameter = None,
    file: Annotated[
        Path | None, Option(help="Run on every row of this file.", rich_help_panel=_FILES)
    ] = None,
    out: Annotated[
        Path | None,
        Option(help=".csv, .tsv, .jsonl or .xlsx.", show_default="standard output", rich_help_panel=_FILES),
    ] = None,
    threshold: Annotated[
        float | None, Option(help="List every label with this score or more.", rich_help_panel=_FILES)
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Rows in a request.", rich_help_panel=_FILES)] = 32,
    concurrency: options.Concurrency = 4,
    retry_seconds: options.RetrySeconds = 120,
    overwrite: options.Overwrite = False,
    text_column: options.TextColumn = None,
    pair_column: options.PairColumn = None,
    file_format: options.FileFormat = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    url: options.Url = options.DEFAULT_URL,
    key: options.Key = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on one text, or on every row of a file."""
    if (text is None) == (file is None):
        raise InvalidInput("Give either a TEXT or --file FILE.")
    misplaced = {
        "--chat is for text-generation.": chat and task != "text-generation",
        "--out and --threshold go with --file.": not file and (out or threshold is not None),
        "--threshold is for tasks that give labels.": threshold is not None
        and "predicted_label" not in TASKS[task].columns,
        "With --file, name a column with --pair-column, not --pair.": file and pair is not None,
        f"{task} takes one text, so no --pair.": (pair is not None or pair_column)
        and not TASKS[task].pair_keys,
        f"{task} needs a second text: pass --pair or --context.": not file
        and pair is None
        and TASKS[task].needs_pair,
    }
    for complaint, applies in misplaced.items():
        if applies:
            raise InvalidInput(complaint)
    parameters = _parameters(parameter, labels, top_k, max_new_tokens)
    if task == "zero-shot-classification" and "candidate_labels" not in parameters:
        raise InvalidInput(f"{task} needs labels to choose from: pass --labels a,b,c.")

    with Client(url, key) as client:
        if file is None:
            text = _standard_input() if text == "-" else text
            _run_one(client, task, model, TASKS[task].input(text or "", pair), parameters, chat, as_json)
            return
        if out and out.exists() and not overwrite:
            raise InvalidInput(f"{out} is already there. Name another --out, or pass --overwrite.")
        reading = options.read_options(
            text_column, pair_column, None, file_format, encoding, sheet, no_header
        )
        labelling = Labelling(task, file, reading, chat, threshold, batch_size, concurrency)
        sender = Sender(client, task, model, parameters, retry_seconds)
        rows, bad_rows = label_file(labelling, sender, out, as_json)

    if out and as_json:
        terminal.print_json({"out": str(out), "model": sender.model, "rows": rows, "bad_rows": bad_rows})
    elif out:
        terminal.say(f"{sender.model} answered {terminal.count(rows - bad_rows, 'row')}. They are in {out}.")
    if bad_rows:
        raise InvalidInput(
            f"{bad_rows:,} of {terminal.count(rows, 'row')} failed. The `error` column says why."
        )


def models(
    url: options.Url = options.DEFAULT_URL, key: options.Key = None, as_json: options.Json = False
) -> None:
    """List the bases and your adapters."""
    with Client(url, key) as client:
        items = client.call("GET", route("models"))["data"]
    if as_json:
        terminal.print_json(items)
        return
    fields = ["id", "kind", "base_model", "quantization", "state", "tasks"]
    terminal.print_table(["name", *fields[1:]], ([item[field] for field in fields] for item in items))


def _parameters(
    settings: list[str] | None, labels: str | None, top_k: int | None, max_new_tokens: int | None
) -> Parameters:
    named = {
        "candidate_labels": options.label_names(labels),
        "top_k": top_k,
        "max_new_tokens": max_new_tokens,
    }
    return tasks.parse_parameters(settings) | {
        name: value for name, value in named.items() if value is not None
    }


def _standard_input() -> str:
    data = sys.stdin.buffer.read()
    encoding = encoding_of(data)
    if encoding == "windows-1252":
        terminal.notice(f"Standard input is not Unicode, so it is read as {encoding}.")
    try:
        return data.decode(encoding).replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise InvalidInput("Standard input is not text. Give it as UTF-8.") from None


def _run_one(
    client: Client, task: TaskName, model: str, inputs: Any, parameters: Parameters, chat: bool, as_json: bool
) -> None:
    if chat:
        path, body = tasks.chat_request(model, [{"role": "user", "content": inputs}], parameters)
    else:
        path, body = tasks.request(task, model, inputs, parameters)

    if as_json:
        terminal.print_json(client.call("POST", path, body))
    elif tasks.streams(task, parameters):
        for event in client.events(path, body):
            piece = event["choices"][0]["delta"].get("content") if chat else event["token"]["text"]
            terminal.say(piece or "", end="")
        terminal.say("")
    else:
        if chat:
            result = tasks.chat_result(client.call("POST", path, body))
        else:  # As a list, the answer has one shape whatever the task.
            (result,) = client.call("POST", path, body | {"inputs": [inputs]})
        shown = TASKS[task].display(result)
        if isinstance(shown, str):
            terminal.say(shown)
        else:
            terminal.print_table(*shown)
