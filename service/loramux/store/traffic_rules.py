"""How far traffic may move without its owner saying so outright. A rule is percentages by version."""

import dataclasses
from collections.abc import Mapping, Sequence

from loramux.errors import InvalidInput, NeedsForce
from loramux.store.records import Guard, Version

Rule = dict[int, int]


def objection(version: Version, versions: Mapping[int, Version], traffic: Rule) -> str | None:
    """Why an upload should not give this version all the traffic, unless it says `activate`."""
    if len(traffic) > 1:
        return "Traffic is split between versions"
    return _unproven(version) or _mismatch(version, [versions[number] for number in traffic])


def held_back(cause: str) -> str:
    return f"{cause}, so the traffic was left as it is. Set the traffic to change it."


def check_change(versions: Mapping[int, Version], traffic: Rule, rule: Rule) -> None:
    """Raise unless the versions that have no traffic yet may have some."""
    # In a split, the others must serve what the live versions do, or else what the largest share does.
    kept = [number for number in traffic if number in rule] or sorted(rule, key=rule.__getitem__)[-1:]
    for number in sorted(rule.keys() - traffic.keys()):
        cause = _unproven(versions[number]) or _mismatch(versions[number], [versions[each] for each in kept])
        if cause:
            raise NeedsForce(f"{cause}. To give it traffic all the same, say `force`.")


def aim_guard(guard: Guard, rules: Sequence[Rule], versions: Mapping[int, Version]) -> Guard:
    """Settle which version is the canary, and what a rollback restores. The current rule is the last."""
    rule = rules[-1] if rules else {}
    canary = max(rule, default=None) if guard.version is None else guard.version
    if canary not in rule:
        raise InvalidInput("A guard watches a version that has traffic. Give the canary some.")
    others = {number: weight for number, weight in rule.items() if number != canary}
    if others:
        return dataclasses.replace(guard, version=canary, restores=_scaled(others))
    if guard.max_latency_ratio is not None:
        raise InvalidInput(
            "`max_latency_ratio` compares the canary with a live version, and the canary has all the traffic. "
            "Leave some to another version, or leave that bound out."
        )
    for earlier in reversed(rules):
        if canary not in earlier and earlier.keys() <= versions.keys():
            return dataclasses.replace(guard, version=canary, restores=earlier)
    raise InvalidInput("No other version has had traffic, so a guard would have nothing to roll back to.")


def _scaled(weights: Rule) -> Rule:
    """The same shares of 100. The largest takes what rounding leaves."""
    scaled = {number: weight * 100 // sum(weights.values()) for number, weight in weights.items()}
    scaled[max(scaled, key=scaled.__getitem__)] += 100 - sum(scaled.values())
    return scaled


def _unproven(version: Version) -> str | None:
    if version.evaluation is None or version.evaluation.state == "passed":
        return None
    how = "failed its gate" if version.evaluation.state == "failed" else "is still being scored on its gate"
    return f"`{version.name}@{version.version}` {how}"


def _mismatch(version: Version, live: Sequence[Version]) -> str | None:
    """What callers of the name would lose."""
    model = f"`{version.name}@{version.version}`"
    if live and all(each.base != version.base for each in live):
        return f"{model} is on base `{version.base}`, and version {live[0].version} is on `{live[0].base}`"
    served = [task for task in live[0].tasks if all(task in each.tasks for each in live)] if live else []
    if lost := [task for task in served if task not in version.tasks]:
        return f"{model} does not serve {', '.join(lost)}, which version {live[0].version} does"
    return None
