"""What a workload needs of a system."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from loadtests.adapters import Classifiers, Writers
from loadtests.processes import ServerProcess

Protocol = Literal["rest", "grpc"]


@dataclass(frozen=True)
class Prompt:
    adapter: int
    text: str
    tokens: list[int]
    new_tokens: int  # exactly this many are wanted, greedily, whatever the end token says


# Takes an adapter's index and a text, and encodes the request. The result sends it and gives the best label.
Classifier = Callable[[int, str], Callable[[], Awaitable[str]]]
# Gives each new token's arrival time and id.
Writer = Callable[[Prompt], Awaitable[list[tuple[float, int]]]]


class System:
    name: str
    process: ServerProcess | None = None  # None if it runs inside the load generator

    async def classifier(self, family: Classifiers, adapters: int, protocol: Protocol) -> Classifier:
        """Makes the family's first `adapters` available."""
        raise NotImplementedError(f"{self.name} does not classify.")

    async def writer(self, family: Writers, adapters: int) -> Writer:
        """Makes the family's first `adapters` available."""
        raise NotImplementedError(f"{self.name} does not generate.")
