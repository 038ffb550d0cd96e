"""What a workload needs of a system."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from loadtests.adapters import Classifiers, Writers
from loadtests.processes import ServerProcess

Protocol = Literal["rest", "grpc"]
# "latency": one batch at a time, on all cores. "throughput": batches side by side, each on its own cores.
Mode = Literal["latency", "throughput"]


@dataclass(frozen=True)
class Setting:
    mode: Mode
    batch: int

    def __str__(self) -> str:
        return f"{self.mode} mode, batches of {self.batch}"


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
    merged = False  # whether it serves one merged model, whatever adapter a request names
    setting: Setting | None = None  # one of `settings`; it applies from the next batch

    def settings(self, in_flight: int) -> list[Setting]:
        """Those worth trying for such a load. The fastest is measured."""
        return []

    async def classifier(self, family: Classifiers, adapters: int, protocol: Protocol) -> Classifier:
        """Makes the family's first `adapters` available."""
        raise NotImplementedError(f"{self.name} does not classify.")

    async def writer(self, family: Writers, adapters: int) -> Writer:
        """Makes the family's first `adapters` available."""
        raise NotImplementedError(f"{self.name} does not generate.")
