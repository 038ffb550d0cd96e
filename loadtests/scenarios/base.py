"""What a scenario is."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from loadtests.bench import Bench
from loadtests.results import Results, Row

PEFT_PEERS = ("peft", "peft-tuned")
BERT_PEERS = ("onnxruntime", "openvino")
LLAMA_PEERS = ("llama.cpp", "llama.cpp-merged")
EXTRA_PEERS = (*BERT_PEERS, "ctranslate2")  # each is the name of a package in the `peers` extra
PEERS = (*PEFT_PEERS, "ray-serve", *LLAMA_PEERS, *EXTRA_PEERS)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    about: str
    measure: Callable[[Bench, Any], Awaitable[None]]  # called with loramux's `Tenant`, and with each peer
    rows: Callable[[Results], list[Row]]
    server: str = "main"  # scenarios that name the same one share it
    bases: tuple[str, ...] = ("bert",)
    peers: tuple[str, ...] = ()
