"""What holds for every command, with no server."""

import json
import subprocess
import sys

import pytest
import typer

from loramux.cli import terminal
from loramux.cli.main import app
from loramux.cli.options import label_names
from tests.cli.invoking import Cli
from tests.support.server import free_port

HOSTILE = "[red]a[/] [/nope] :smile: \x1b[2J\x9b\x07\r\u202e\ud800"
SHOWN = r"[red]a[/] [/nope] :smile: \x1b[2J\x9b\x07\r\u202e\ud800"


def test_the_client_imports_neither_torch_nor_ray(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "loramux", "eval", "m", "--data", "a.csv"]
    result = subprocess.run([*command, "--url", f"127.0.0.1:{free_port()}"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 1
    assert "loramux.cli.evaluate" in imported
    assert not imported & {"torch", "ray", "transformers"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["adapters", "list"], "Cannot reach http://127.0.0.1"),
        (["adapters", "list", "--url", "http://"], "names no host"),
        (["adapters", "list", "--key", "clé"], "characters that no key has"),
        (["adapters", "push", "a"], "Missing argument"),
        (["adapters", "route", "a", "3=half"], "such as 3=90"),
        (["adapters", "route", "a", "3=50", "3=50"], "named twice"),
        (["adapters", "delete", "a@"], "must be a number"),
        (["adapters", "delete", "a/versions/1"], "is not a name"),
        (["tenants", "keys", "delete", "acme", ".."], "is not a name"),
        (["tenants", "update", "acme"], "Name a limit"),
        (["tenants", "update", "acme", "--max-adapters", "1.5"], "whole number"),
        (["run", "classify", "m", "a"], "'text-classification'"),
        (["run", "fill-mask", "m"], "either a TEXT or --file"),
        (["run", "fill-mask", "m", "a", "--pair", "b"], "takes one text"),
        (["run", "question-answering", "m", "a"], "--context"),
        (["run", "fill-mask", "m", "a", "-p", "top_k"], "NAME=VALUE"),
        (["run", "fill-mask", "m", "--file", "absent.csv"], "absent.csv is not there"),
        (["eval", "m", "--data", "a.csv", "--min", "90"], "such as 0.9"),
        (["eval", "m", "--data", "a.csv", "--min", "nan"], "such as 0.9"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause):
    assert cause in Cli(f"127.0.0.1:{free_port()}")(*arguments).error


def test_every_command_has_help():
    def paths(command):
        yield []
        for name, inner in getattr(command, "commands", {}).items():
            yield from ([name, *path] for path in paths(inner))

    every = list(paths(typer.main.get_command(app)))
    assert ["tenants", "keys", "create"] in every
    for path in every:
        assert " ".join(["loramux", *path]) in Cli()(*path, "--help").ok


def test_text_is_shown_and_never_obeyed(capsys):
    terminal.print_table([HOSTILE], [[HOSTILE], [[HOSTILE]]])
    terminal.say(HOSTILE)
    terminal.notice(HOSTILE)
    terminal.error(HOSTILE)
    out, err = capsys.readouterr()
    assert (out.count(SHOWN), err.count(SHOWN)) == (4, 2)


def test_json_is_exact_and_holds_no_control_characters(capsys):
    terminal.print_json({"text": HOSTILE + "\n北京"})
    out = capsys.readouterr().out
    assert json.loads(out) == {"text": HOSTILE + "\n北京"}
    assert out.replace("\n", "").isprintable()


def test_labels_come_as_a_list_json_or_a_file(tmp_path):
    (tmp_path / "labels.txt").write_bytes("no, never\r\nyes\r\n".encode("utf-16"))
    assert (
        label_names(str(tmp_path / "labels.txt"))
        == label_names('["no, never", "yes"]')
        == ["no, never", "yes"]
    )
    many = [f"intent_{number}" for number in range(100)]
    assert label_names(", ".join(many)) == many
