"""The command: `python -m loadtests --data FOLDER [SCENARIO ...]`."""

import argparse
import resource
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import uvloop

from loadtests import plots, report, runner
from loadtests.adapters import SMOLLM
from loadtests.arrivals import MAX_IN_FLIGHT
from loadtests.options import Options
from loadtests.scenarios import SCENARIOS
from loadtests.scenarios.base import EXTRA_PEERS, LLAMA_PEERS, PEERS


def at_least(least: float, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return value

    return number


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m loadtests",
        description="Runs loramux and its peers in turn on this machine, and writes a table, JSON and plots.",
        epilog="scenarios:\n" + "\n".join(f"  {name:16}{item.about}" for name, item in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    add("--data", type=path, required=True, help="holds banking77/test.csv and uner-ewt/test.iob2")
    add("--work", type=path, default="~/.cache/loramux-loadtests", help="kept between runs (%(default)s)")
    add("--out", type=path, default="results", help="for the table, JSON and plots (%(default)s)")
    add("--peers", help=f"'none', or some of {','.join(PEERS)} (all that are installed or given paths)")
    add("--peers-only", action="store_true", help="leave loramux out, to tune a peer")
    add("--llama-server", type=path, help="llama.cpp's server, built for this processor")
    add("--llama-source", type=path, help="the folder that holds its convert_*_to_gguf.py scripts")
    add("--decoder", default=SMOLLM, help="a Llama to generate with, by Hub id or folder (%(default)s)")
    add("--quantization", choices=["auto", "int8", "nf4", "none"], default="auto")
    add("--seconds", type=at_least(0.1, float), default=2.5, help="of each repeat (%(default)s)")
    add("--warm-up", type=at_least(0, float), default=0.5, help="seconds, before the repeats (%(default)s)")
    add("--repeats", type=at_least(1, int), default=3, help="(%(default)s)")
    add("--many-adapters", type=at_least(20, int), default=1000, help="(%(default)s)")
    add("--soak-requests", type=at_least(100, int), default=100_000, help="(%(default)s)")
    add("--accuracy-texts", type=at_least(50, int), help="of each data set (all)")
    return parser


def parse_options() -> Options:
    parser = make_parser()
    given = parser.parse_args()
    has_llama = given.llama_server or given.llama_source
    absent = [peer for peer in EXTRA_PEERS if not find_spec(peer)]
    if given.peers is None:
        peers = [peer for peer in PEERS if peer not in absent and (has_llama or peer not in LLAMA_PEERS)]
    else:
        peers = [] if given.peers == "none" else given.peers.split(",")
    options = Options(**vars(given) | {"peers": peers, "scenarios": given.scenarios or list(SCENARIOS)})
    for kind, names, known in (("scenario", options.scenarios, SCENARIOS), ("peer", peers, PEERS)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"there is no {kind} {unknown[0]}. Choose from {', '.join(known)}.")
    if lacking := [peer for peer in peers if peer in absent]:
        parser.error(f"{lacking[0]} is not installed. It comes with the `peers` extra.")
    needed = [options.banking77, *([options.universal_ner] if "accuracy" in options.scenarios else [])]
    if set(LLAMA_PEERS) & set(peers):
        if not (options.llama_server and options.llama_source):
            parser.error("llama.cpp needs both --llama-server and --llama-source.")
        needed += [options.llama_server, options.llama_source / "convert_lora_to_gguf.py"]
    if missing := [file for file in needed if not file.is_file()]:
        parser.error(f"{missing[0]} does not exist.")
    return options


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_IN_FLIGHT if hard == resource.RLIM_INFINITY else min(2 * MAX_IN_FLIGHT, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def main() -> int:
    options = parse_options()
    allow_many_connections()
    # As Ctrl-C does, so that servers are stopped.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        results = uvloop.run(runner.run(options))
    except KeyboardInterrupt:
        return 130
    report.write(options, results)
    plots.draw(results, options.out)
    print(f"{report.targets(options, results)}\n\nWritten to {options.out}.")
    return int(bool(results.failures) or any(item.summary.faults for item in results.measurements))


if __name__ == "__main__":
    sys.exit(main())
