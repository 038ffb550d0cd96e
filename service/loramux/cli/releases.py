"""`loramux adapters route`, `rollback` and `stats`: an adapter's traffic, and how its versions fare."""

import re
from typing import Annotated, Any

from typer import Argument, Option

from loramux.cli import terminal
from loramux.cli.client import Client, route
from loramux.cli.options import DEFAULT_URL, AdapterName, Json, Key, Url
from loramux.errors import InvalidInput

_GUARD = "Guard: roll the canary back by itself"


def set_traffic(
    name: AdapterName,
    shares: Annotated[
        list[str] | None,
        Argument(metavar="[VERSION[=PERCENT]]...", help="`3` for all traffic, or `3=90 4=10`."),
    ] = None,
    shadow: Annotated[
        str | None,
        Option(metavar="VERSION[=PERCENT]", help="Also run this share of requests on a candidate."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Though a version failed its gate, or serves less than the others.")
    ] = False,
    max_error_rate: Annotated[float | None, Option(help="Such as 0.05.", rich_help_panel=_GUARD)] = None,
    max_latency_ratio: Annotated[
        float | None, Option(help="Of its median to the other versions'.", rich_help_panel=_GUARD)
    ] = None,
    canary: Annotated[
        int | None,
        Option(help="Its version.", show_default="the newest with traffic", rich_help_panel=_GUARD),
    ] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Share an adapter's requests among its versions. A shadow or a guard that is not given ends."""
    weights: dict[int, int] = {}
    for version, percent in map(_share, " ".join(shares or ()).replace(",", " ").split()):
        if version in weights:
            raise InvalidInput(f"Version {version} is named twice.")
        weights[version] = percent
    guard = {"max_error_rate": max_error_rate, "max_latency_ratio": max_latency_ratio, "version": canary}
    rule = {
        "weights": weights or None,
        "shadow": dict(zip(("version", "percent"), _share(shadow), strict=True)) if shadow else None,
        "guard": guard if any(value is not None for value in guard.values()) else None,
    }
    if not any(rule.values()):
        raise InvalidInput(
            "Name the versions' shares, such as 3=90 4=10, or give --shadow or a guard's bound."
        )
    with Client(url, key) as client:
        before = client.call("GET", route("adapters", name))
        adapter = client.call("PUT", route("adapters", name, "traffic"), rule | {"force": force})
    for part in ("shadow", "guard"):
        if before[part] and not adapter[part]:
            terminal.notice(f"The {part} on version {before[part]['version']} has ended.")
    _print_traffic(adapter, as_json)


def rollback(name: AdapterName, url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False) -> None:
    """Restore the traffic rule before the current one."""
    with Client(url, key) as client:
        _print_traffic(client.call("POST", route("adapters", name, "rollback"), {}), as_json)


def stats(name: AdapterName, url: Url = DEFAULT_URL, key: Key = None, as_json: Json = False) -> None:
    """Show each version's score, requests, errors, latency and agreement as a shadow."""
    with Client(url, key) as client:
        adapter = client.call("GET", route("adapters", name))
        versions = [
            {"version": version["version"], "evaluation": version["evaluation"]}
            | client.call("GET", route("adapters", name, "versions", version["version"], "stats"))
            for version in adapter["versions"]
        ]
    if as_json:
        terminal.print_json(versions)
        return
    rows = []
    for each in versions:
        evaluation, latency, shadow = each["evaluation"] or {}, each["latency"], each["shadow"]
        rows.append(
            [
                each["version"],
                f"{adapter['traffic'].get(str(each['version']), 0)}%",
                evaluation.get("state"),
                evaluation.get("score"),
                each["requests"],
                each["errors"],
                *(latency and f"{latency[point] * 1000:.0f} ms" for point in ("p50", "p95")),
                f"{shadow['agreed'] / shadow['compared']:.1%} of {shadow['compared']:,}"
                if shadow["compared"]
                else None,
            ]
        )
    terminal.print_table(
        ["version", "traffic", "gate", "score", "requests", "errors", "p50", "p95", "agreement"], rows
    )


def main_version(adapter: dict[str, Any]) -> dict[str, Any]:
    """The version with the most traffic, or else the newest."""
    return max(
        adapter["versions"],
        key=lambda version: (adapter["traffic"].get(str(version["version"]), 0), version["version"]),
    )


def describe_traffic(weights: dict[str, int]) -> str:
    return ", ".join(f"{percent}% to version {version}" for version, percent in weights.items()) or "none"


def print_watching(adapter: dict[str, Any]) -> None:
    if shadow := adapter["shadow"]:
        terminal.say(f"Version {shadow['version']} shadows {shadow['percent']:g}% of the requests.")
    if guard := adapter["guard"]:
        bounds = [
            f"{name} {guard[name]:g}"
            for name in ("max_error_rate", "max_latency_ratio")
            if guard[name] is not None
        ]
        terminal.say(
            f"If version {guard['version']} passes {' or '.join(bounds)}, a guard sends "
            f"{describe_traffic(guard['restores'])}."
        )


def _share(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"@?([0-9]+)(?:=([0-9]+)%?)?", text)
    if not match:
        raise InvalidInput(f"{text!r} is not a version with a whole percentage, such as 3=90.")
    return int(match[1]), int(match[2] or 100)


def _print_traffic(adapter: dict[str, Any], as_json: bool) -> None:
    if as_json:
        terminal.print_json(adapter)
    else:
        terminal.say(f"{adapter['name']} sends {describe_traffic(adapter['traffic'])}.")
        print_watching(adapter)
