"""For each task: how examples become tensors, and how held-out examples are scored."""

from loramux.datafiles.examples import LabelledTask
from loramux.training.objectives.base import Objective
from loramux.training.objectives.labelling import Classification, Tagging
from loramux.training.objectives.language import Generation, MaskFilling, SequenceToSequence

OBJECTIVES: dict[LabelledTask, type[Objective]] = {
    "text-classification": Classification,
    "token-classification": Tagging,
    "fill-mask": MaskFilling,
    "text-generation": Generation,
    "summarization": SequenceToSequence,
    "translation": SequenceToSequence,
}

__all__ = ["OBJECTIVES", "Objective"]
