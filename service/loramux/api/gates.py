"""A gate as callers write it, in JSON or as a message. The gateway checks each example against the task."""

from typing import Any

from loramux.api.validation import Int32, Items, StrictModel
from loramux.store.gates import GateContent


class LabelledExample(StrictModel):
    inputs: Any
    """One input, as the task's route takes it, or a chat's messages."""
    expected: Any
    """A label or a list of them, a text, or a list of spans with `entity_group`, `start` and `end`."""


class GateParameters(StrictModel):
    """The task's own, for every example."""

    max_new_tokens: Int32 | None = None
    stop: Items[str] | None = None
    truncation: bool | None = None
    prefix: str | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None


class GateRule(StrictModel):
    """A bound that is left out does not apply."""

    task: str
    examples: Items[LabelledExample]
    """At most 10,000, and 4 MiB as JSON."""
    min_score: float | None = None
    max_drop: float | None = None
    """How far below the live version's score a new version's may be."""
    parameters: GateParameters | None = None

    def content(self) -> GateContent:
        parameters = self.parameters.model_dump(exclude_none=True) if self.parameters else {}
        return GateContent(
            self.task, list(map(dict, self.examples)), self.min_score, self.max_drop, parameters
        )
