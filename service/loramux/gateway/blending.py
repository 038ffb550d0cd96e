"""A blend's sources, from the names that a caller gives to exact versions. An engine does the arithmetic."""

import math
from collections.abc import Mapping

from loramux.errors import BaseChanged, InvalidInput, NotFound, TooLarge
from loramux.gateway.messages import BlendSource
from loramux.gateway.names import quoted
from loramux.gateway.pool import EnginePool
from loramux.store.records import Adapter, Version

MAX_SOURCES = 16


def resolve_sources(
    weights: Mapping[str, float],
    adapters: Mapping[str, Adapter],
    pools: Mapping[str, EnginePool],
    max_bytes: int,
) -> list[BlendSource]:
    """`adapters` are the caller's own. The sources are in order of name, and share one base."""
    if not 0 < len(weights) <= MAX_SOURCES:
        raise InvalidInput(f"A blend takes 1 to {MAX_SOURCES} `sources`, and this has {len(weights)}.")
    found: dict[str, BlendSource] = {}
    for model, weight in sorted(weights.items()):
        if not math.isfinite(weight):
            raise InvalidInput(f"The weight of {quoted(model)} must be a finite number, not {weight}.")
        source = BlendSource(find_version(model, adapters), weight)
        if found.setdefault(source.name, source) is not source:
            raise InvalidInput(f"`{source.name}` is among the sources twice. Name it once.")
    sources = [found[name] for name in sorted(found)]

    first = sources[0]
    for source in sources:
        if (base := source.version.base) != first.version.base:
            raise InvalidInput(
                f"`{first.name}` is on base `{first.version.base}` and `{source.name}` is on `{base}`. "
                "A blend's sources must share a base."
            )
        if base not in pools:
            raise BaseChanged(
                f"`{source.name}` was uploaded for base `{base}`, which this server no longer has."
            )
        pools[base].check(source.version)
    if (total := sum(source.version.size_bytes for source in sources)) > max_bytes:
        raise TooLarge(f"The sources take {total} bytes together, and the limit is {max_bytes}.")
    return sources


def find_version(model: str, adapters: Mapping[str, Adapter]) -> Version:
    """`tone@2`, or for `tone` the version that has all its traffic."""
    name, pinned, number = model.partition("@")
    adapter = adapters.get(name)
    if adapter is None:
        raise NotFound(f"There is no adapter {quoted(name)}.")
    if pinned:
        if version := adapter.find_version(number):
            return version
        raise NotFound(f"`{name}` has no version {quoted(number)}. Its newest is {max(adapter.versions)}.")
    if len(adapter.traffic) != 1:
        cause = "is split between versions" if adapter.traffic else "goes to no version"
        example = max(adapter.traffic or adapter.versions)
        raise InvalidInput(f"The traffic of `{name}` {cause}. Name one, such as `{name}@{example}`.")
    return adapter.versions[next(iter(adapter.traffic))]
