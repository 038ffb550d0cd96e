"""Runs the command in this process, as its entry point does."""

import contextlib
import io
import json
from dataclasses import dataclass

import pytest

from loramux.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def ok(self) -> str:
        assert self.status == 0, self.err
        return self.out

    @property
    def error(self) -> str:
        """The one line of a failure."""
        lines = [line for line in self.err.splitlines() if not line.startswith(("Note: ", "Step "))]
        assert self.status != 0, self.out
        assert len(lines) == 1 and lines[0].startswith("Error: "), self.err
        return lines[0]


class Cli:
    def __init__(self, url: str | None = None, key: str | None = None) -> None:
        self._env = {"LORAMUX_URL": url, "LORAMUX_KEY": key, "LORAMUX_ADMIN_KEY": None}

    def __call__(self, *arguments: object, stdin: str = "") -> Outcome:
        out, err = io.StringIO(), io.StringIO()
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
            for name, value in self._env.items():
                patch.setenv(name, value or "")
            with pytest.raises(SystemExit) as ended:
                main([str(argument) for argument in arguments])
        return Outcome(ended.value.code, out.getvalue(), err.getvalue())

    def json(self, *arguments: object):
        return json.loads(self(*arguments, "--json").ok)
