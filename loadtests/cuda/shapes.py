"""The models that are measured, and how hard each is loaded. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    family: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int
    streams: tuple[int, ...] = (1, 16, 128)
    adapters: int = 32
    many_adapters: int = 1000  # a tenth of them fit in the cache, or `adapters` if that is more
    new_tokens: int = 64
    checked_tokens: tuple[int, ...] = (5, 40, 300)  # the lengths of the texts whose answers are checked

    @property
    def generates(self) -> bool:
        return self.family == "llama"


_LIGHT = {"streams": (1, 3), "adapters": 3, "many_adapters": 5, "new_tokens": 4, "checked_tokens": (5, 20)}
SHAPES = {
    "bert-base": Shape("bert", 768, 3072, 12, 12, 12, 30_522),
    "1b": Shape("llama", 2048, 8192, 16, 32, 8, 128_256),
    "7b": Shape("llama", 4096, 14_336, 32, 32, 8, 32_000),
    # These only test the command.
    "tiny-bert": Shape("bert", 64, 128, 1, 2, 2, 500, **_LIGHT),
    "tiny-llama": Shape("llama", 64, 128, 1, 4, 2, 500, **_LIGHT),
}
