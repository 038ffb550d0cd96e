"""One of a blend's sources, and the rule for its parts that cannot be weighted."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from loramux.adapters.blueprint import Blueprint
from loramux.adapters.load import Loaded, load_adapter
from loramux.errors import InvalidAdapter

T = TypeVar("T")


@dataclass(eq=False)
class Source:
    name: str  # such as "tone@2"
    weight: float
    folder: Path
    loaded: Loaded

    @property
    def head(self) -> str | None:
        return self.loaded.adapter.traits.head

    @property
    def lora_layers(self) -> list[str]:
        return [name for name, override in self.loaded.draft.overrides.items() if override.down is not None]


def load_source(name: str, folder: Path, weight: float, base: Blueprint, max_rank: int) -> Source:
    loaded = load_adapter(folder, base, max_rank)
    method = "DoRA" if loaded.draft.config.settings.get("use_dora") else loaded.method
    if method != "LORA":
        raise InvalidAdapter(f"`{name}` is {method}, and only plain LoRA in PEFT's format can be blended.")
    return Source(name, weight, folder, loaded)


def sole_owner(
    what: str, parts: Mapping[Source, T], same: Callable[[T, T], bool] = operator.eq
) -> Source | None:
    """The first of the sources that have such a part. All the others must have the same."""
    first = next(iter(parts), None)
    for other in parts:
        if first is not None and other is not first and not same(parts[first], parts[other]):
            raise InvalidAdapter(
                f"`{first.name}` and `{other.name}` have different {what}. A blend weights only LoRA's "
                "matrices, so its sources must agree on all else that they hold."
            )
    return first
