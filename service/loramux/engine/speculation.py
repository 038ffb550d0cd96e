"""Speculative decoding by prompt lookup: guess that a text goes on as it did where its last tokens came before.

A step runs the draft with the last token, and chooses a token after each, with the draw that its position would have
had anyway. A draft's token is kept only if it is the one chosen. So the text is the same as with no drafts.
"""

import time
from array import array
from collections.abc import Sequence as Items

from loramux.engine.scheduler import PagedScheduler
from loramux.engine.sequence import Chunk, Sequence

_MATCH_TOKENS = (4, 2)  # the longer is tried first
_LOOKED_BACK = 16_384  # tokens
_MOST_TOKENS = 15
_LONGEST_PAUSE = 32  # tokens
_MASK_SECONDS = 0.002  # a step spends about this long on grammars' masks for drafts


class Speculator:
    def __init__(self, scheduler: PagedScheduler, rows: int) -> None:
        """Drafts fill a step up to `rows` tokens."""
        self._scheduler, self._rows = scheduler, rows

    def add_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        room, until, drafted = self._room(chunks), time.monotonic() + _MASK_SECONDS, []
        if not room:
            return chunks
        for chunk in chunks:
            sequence, state = chunk.sequence, chunk.sequence.work.state
            if state and _is_due(chunk) and not sequence.unseen:
                most = min(room, sequence.draft_tokens, sequence.max_length - len(sequence.ids) - 1)
                draft = _look_up(sequence, most)
                draft, began = draft[: self._scheduler.reserve(sequence, len(draft))], time.monotonic()
                if draft and not (state.prepares and began > until):
                    lines = tuple(state.lines_after(draft))
                    chunk = chunk._replace(draft=tuple(draft[: len(lines)]), draft_lines=lines)
                    self._scheduler.charge(sequence, len(lines))
                    if state.prepares and time.monotonic() > began + 10 * _MASK_SECONDS:
                        sequence.drafts_from = (
                            sequence.max_length
                        )  # Its masks are slow, and others wait for them.
            drafted.append(chunk)
        return drafted

    def needs_tokens(self, chunks: list[Chunk]) -> bool:
        """Whether the step just launched must be read before the next is built, because of a draft or for one."""
        return any(chunk.draft for chunk in chunks) or bool(
            self._room(chunks) and any(_is_due(chunk) and _look_up(chunk.sequence, 1) for chunk in chunks)
        )

    def learn(self, chunk: Chunk, right: int) -> None:
        """Drafts grow while they are right. After each that misses, the pause is twice as long."""
        sequence = chunk.sequence
        grown = (
            2 * sequence.draft_tokens if right == len(chunk.draft) else (sequence.draft_tokens + right) // 2
        )
        sequence.draft_tokens = min(max(grown, 2), _MOST_TOKENS)
        sequence.draft_misses = 0 if right else sequence.draft_misses + 1
        if not right:
            pause = min(2 ** (sequence.draft_misses - 1) - 1, _LONGEST_PAUSE)
            sequence.drafts_from = max(sequence.drafts_from, len(sequence.ids) + pause)

    def _room(self, chunks: list[Chunk]) -> int:
        """For each sequence's draft."""
        rows = sum([chunk.tokens * chunk.sequence.width for chunk in chunks])
        return max(self._rows - rows, 0) // max(len(chunks), 1)


def matching(draft: Items[int], rows: Items[Items[float]]) -> int:
    """How many of the draft's first tokens the sampler chose too. A row starts with its token."""
    return next((at for at, id in enumerate(draft) if rows[at][0] != id), len(draft))


def _is_due(chunk: Chunk) -> bool:
    sequence = chunk.sequence
    decodes = (
        chunk.last and chunk.tokens == 1 and sequence.width == 1 and sequence.rows_read == len(sequence.rows)
    )
    return decodes and sequence.drafts_from <= len(sequence.ids) < sequence.max_length


def _look_up(sequence: Sequence, most: int) -> list[int]:
    """Up to `most` tokens: those that followed the latest earlier copy of the last few that the host has seen."""
    end = len(sequence.ids) - sequence.unseen
    virtual = sequence.prompt_length - len(sequence.work.ids)
    ids = sequence.ids[max(end - _LOOKED_BACK, virtual) : end]
    text = array("i", ids).tobytes()  # `rfind` searches bytes in C.
    for size in _MATCH_TOKENS:
        found = text.rfind(text[-4 * size :], 0, -4)
        while found > 0 and found % 4:
            found = text.rfind(text[-4 * size :], 0, found + 4 * size - 1)
        if found >= 0:
            following = ids[found // 4 + size :]
            return (
                (following * (most // len(following) + 1))[:most]
                if len(following) < most
                else following[:most]
            )
    return []
