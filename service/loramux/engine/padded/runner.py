"""Steps on a padded trunk. Generations of a like length form a cohort, which they join and leave at any step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter
from loramux.engine.base import Base
from loramux.engine.families import Shape
from loramux.engine.padded.memory import Memory
from loramux.engine.padded.trunk import PaddedTrunk
from loramux.engine.runner import Outcome, Runner
from loramux.engine.sequence import Sequence
from loramux.engine.trunk import Piece

_FREE_PADDING = 512  # tokens that cost less than one more pass through the model


def worth_padding(padded_tokens: int, tokens: int) -> bool:
    return padded_tokens <= 2 * tokens + _FREE_PADDING


@dataclass
class _Cohort:
    lane: Adapter | None
    memories: list[Memory]
    members: list[Outcome]  # in the order of their rows: one for each line


class PaddedRunner(Runner):
    """Cohorts are only a cache: a sequence that is in none is computed again from its tokens."""

    def __init__(self, base: Base, trunk: PaddedTrunk) -> None:
        super().__init__(base)
        self._trunk = trunk
        self._cohorts: list[_Cohort] = []

    def release(self) -> None:
        super().release()
        self._cohorts = []

    def _forward(self, outcomes: list[Outcome]) -> tuple[Tensor, list[int]]:
        earlier, self._cohorts = self._cohorts, []
        pending = {outcome.chunk.sequence: outcome for outcome in outcomes}
        cohorts: list[_Cohort] = []
        for cohort in earlier:
            if self._carry_over(cohort, pending) and not any(_absorb(other, cohort) for other in cohorts):
                cohorts.append(cohort)

        hidden: dict[Outcome, Tensor] = {}
        for cohort in cohorts:
            pieces = [Piece(line.ids[-1:], 0, _adapter(m)) for m in cohort.members for line in m.lines]
            hidden |= self._split(cohort.members, self._trunk.write(pieces, cohort.memories))
        for lane, members in self._batches(list(pending.values())):
            if members[0].lines:
                lines = [(member, line) for member in members for line in member.lines]
                memories, outputs = self._trunk.begin(
                    [Piece(line.lead + line.ids, 0, _adapter(member)) for member, line in lines],
                    [member.chunk.sequence.work.ids for member, _ in lines],
                )
                cohorts.append(_Cohort(lane, memories, members))
                hidden |= self._split(members, outputs)
            else:
                works = [member.chunk.sequence.work for member in members]
                pieces = [
                    Piece(w.ids, 0, _adapter(m), w.type_ids) for m, w in zip(members, works, strict=True)
                ]
                hidden |= zip(members, self._trunk.read(pieces), strict=True)
        self._cohorts = cohorts
        parts = [hidden[outcome] for outcome in outcomes]
        return torch.cat(parts), [len(part) for part in parts]

    def _carry_over(self, cohort: _Cohort, pending: dict[Sequence, Outcome]) -> bool:
        """Leaves in the cohort the rows that go on by one token, and takes their sequences from `pending`."""
        members, parents, sources = [], [], []
        first = 0
        for before in cohort.members:
            now = pending.get(before.chunk.sequence)
            if now and now.chunk.tokens == 1 and len(now.lines[0].ids) == len(before.lines[0].ids) + 1:
                members.append(pending.pop(before.chunk.sequence))
                parents += [first + line.parent for line in now.lines]
                # Beams share their source, so its rows need not follow them.
                sources += [first + min(row, len(before.lines) - 1) for row in range(len(now.lines))]
            first += len(before.lines)
        cohort.members = members
        for memory, rows in zip(cohort.memories, (parents, sources), strict=False):
            if rows and rows != list(range(first)):
                memory.select(rows, self._trunk.backend)
        return bool(members)

    def _batches(self, outcomes: list[Outcome]) -> Iterator[tuple[Adapter | None, list[Outcome]]]:
        alike: dict[tuple[Adapter | None, bool, object], list[Outcome]] = defaultdict(list)
        for outcome in sorted(outcomes, key=lambda outcome: len(outcome.chunk.sequence.ids)):
            adapter, lines = _adapter(outcome), outcome.lines
            # Padding between a tuned prefix and its row would change their distance.
            prefixed = (adapter, len(lines[0].ids)) if adapter and adapter.prefix is not None else None
            alike[self._trunk.lane(adapter), bool(lines), prefixed].append(outcome)
        for (lane, *_), members in alike.items():
            batch: list[Outcome] = []
            tokens = 0
            for member in members:
                length = len(member.chunk.sequence.ids)
                if not worth_padding(length * (len(batch) + 1), tokens + length):
                    yield lane, batch
                    batch, tokens = [], 0
                batch.append(member)
                tokens += length
            yield lane, batch

    def _split(self, members: list[Outcome], outputs: Tensor) -> Iterator[tuple[Outcome, Tensor]]:
        """A decoder's member gets its chunk's rows. An encoder-decoder's gets the last of each of its lines."""
        for member, rows in zip(
            members, outputs.split([len(member.lines) for member in members]), strict=True
        ):
            yield (
                member,
                rows[0, -member.chunk.tokens :] if self._trunk.shape is Shape.DECODER else rows[:, -1],
            )


def _absorb(cohort: _Cohort, other: _Cohort) -> bool:
    pairs = list(zip(cohort.memories, other.memories, strict=True))
    padded = sum(max(a.mask.shape[1], b.mask.shape[1]) * (len(a.mask) + len(b.mask)) for a, b in pairs)
    tokens = sum(np.count_nonzero(memory.mask) for pair in pairs for memory in pair)
    if cohort.lane is not other.lane or not worth_padding(padded, int(tokens)):
        return False
    for memory, joining in pairs:
        memory.join(joining)
    cohort.members += other.members
    return True


def _adapter(outcome: Outcome) -> Adapter | None:
    return outcome.chunk.sequence.request.adapter
