"""Results as rows of a Markdown table, written to the terminal and to a file as each comes."""

from pathlib import Path
from typing import NamedTuple

HEAD = "| part | check | measured | aim | verdict |\n| --- | --- | --- | --- | --- |"
FAULTS = ("WRONG", "FAILED", "OUT OF TIME")  # These verdicts make the command fail. A missed aim does not.


class Result(NamedTuple):
    check: str
    measured: str
    aim: str = ""
    verdict: str = ""


def against_aim(check: str, measured: str, aim: str, met: bool) -> Result:
    return Result(check, measured, aim, "met" if met else "missed")


def write(file: Path, line: str) -> None:
    print(line, flush=True)
    with file.open("a") as stream:
        stream.write(f"{line}\n")


def write_result(file: Path, part: str, result: Result) -> None:
    cells = (" ".join(cell.replace("|", "/").split()) for cell in (part, *result))
    write(file, f"| {' | '.join(cells)} |")


def has_faults(file: Path) -> bool:
    return any(f"| {verdict} |\n" in file.read_text() for verdict in FAULTS)
