"""Where a decoder's beams lie in the paged KV cache.

The beams share the prompt's full pages. After those, each has a tail of its own: the sequence's pages go on with
every beam's first tail page, then every beam's second, and so on. When a beam continues another, that one's tail is
copied over its own before the step.
"""

from array import array
from collections.abc import Sequence as Items
from typing import NamedTuple

import numpy as np

from loramux.engine.sequence import Chunk, Sequence
from loramux.tasks.work import Line


class BeamChunk(NamedTuple):
    ids: list[list[int]]  # each beam's tokens in the chunk
    pages: list["array[int]"]  # each beam's block table
    copies: np.ndarray  # [2, slots]: from and to


def tail_start(sequence: Sequence, page_tokens: int) -> int:
    return sequence.prompt_length // page_tokens * page_tokens


def pages_needed(prompt_length: int, length: int, beams: int, page_tokens: int) -> int:
    shared = prompt_length // page_tokens
    return shared + beams * (-(-length // page_tokens) - shared)


def lay_out(chunk: Chunk, lines: Items[Line], page_tokens: int) -> BeamChunk:
    """The chunk is a last token, or after preemption the whole tail. Only the first has anything to copy."""
    sequence = chunk.sequence
    start = tail_start(sequence, page_tokens)
    shared, tails = sequence.pages[: start // page_tokens], sequence.pages[start // page_tokens :]
    virtual = [0] * (sequence.prompt_length - len(sequence.work.ids))
    ids = [(virtual + line.text[-chunk.tokens :].tolist())[-chunk.tokens :] for line in lines]
    pages = [shared + tails[beam :: sequence.width] for beam in range(len(lines))]

    moves = np.array(
        [[line.parent, beam] for beam, line in enumerate(lines) if line.parent != beam], np.int64
    )
    page, within = np.divmod(np.arange(sequence.computed - start), page_tokens)
    slots = np.array(tails, np.int64)[page * sequence.width + moves.reshape(-1, 2, 1)] * page_tokens + within
    return BeamChunk(ids, pages, slots.transpose(1, 0, 2).reshape(2, -1))
