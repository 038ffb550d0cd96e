"""How a translation model is told its languages."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Languages:
    # Where the target's code goes: it is the answer's "first" token (NLLB, mBART-50), the decoder's "start" token
    # (mBART), or in the "source" before the text (Marian).
    target_place: Literal["first", "start", "source"]
    ids: dict[str, int]  # by code, such as "fra_Latn"
    source: str | None  # as the tokenizer was saved
    target: str | None
    framed_id: int | None = (
        None  # the source's code in the tokenizer's frame; None if the model is not told it
    )
