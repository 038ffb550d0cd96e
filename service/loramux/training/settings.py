"""What a training run can be told. Imports no torch, so that the command line can describe it."""

import math
from dataclasses import dataclass
from typing import Literal

from loramux.datafiles.examples import LabelledTask

Method = Literal["lora", "rslora", "dora", "adalora", "ia3", "prompt-tuning", "prefix-tuning", "houlsby"]
Quantization = Literal["none", "nf4"]

_LEARNING_RATES: dict[Method, float] = {
    "lora": 1e-3,
    "rslora": 5e-4,
    "dora": 1e-3,
    "adalora": 3e-3,
    "ia3": 5e-3,
    "prompt-tuning": 1e-2,
    "prefix-tuning": 1e-2,
    "houlsby": 1e-3,
}
_EPOCHS, _MIN_STEPS, _MAX_EPOCHS = 3, 200, 30


@dataclass(frozen=True, slots=True)
class TrainingSettings:
    """None asks for a default that depends on the task, the method or the amount of data."""

    task: LabelledTask
    base: str
    method: Method = "lora"
    quantization: Quantization = "none"
    rank: int = 8
    alpha: int | None = None
    targets: tuple[str, ...] = ()
    virtual_tokens: int = 16
    epochs: float | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    max_length: int | None = None  # tokens
    held_out: float = 0.1  # share of the examples
    seed: int = 0

    @property
    def uses_virtual_tokens(self) -> bool:
        return self.method in ("prompt-tuning", "prefix-tuning")

    def chosen_batch_size(self) -> int:
        # A score for every word of the vocabulary at every position takes much memory.
        return self.batch_size or (16 if self.task.endswith("classification") else 8)

    def chosen_learning_rate(self) -> float:
        # Decoders forget what they knew at the rate that suits a new head.
        return self.learning_rate or _LEARNING_RATES[self.method] / (
            2 if self.task == "text-generation" else 1
        )

    def steps(self, examples: int) -> int:
        per_epoch = math.ceil(examples / self.chosen_batch_size())
        epochs = self.epochs or min(max(_EPOCHS, math.ceil(_MIN_STEPS / per_epoch)), _MAX_EPOCHS)
        return math.ceil(epochs * per_epoch)
