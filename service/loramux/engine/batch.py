"""One step as plain data. It points at no request, and it pickles."""

import bisect
import dataclasses
from array import array
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from loramux.engine import beam_layout
from loramux.engine.sampling_batch import SamplingBatch, Turn, build_sampling
from loramux.engine.sequence import Chunk
from loramux.tasks.work import PromptLogprobs, TopTokens


class Read(NamedTuple):
    """Rows of the backbone's output that a task wants, through a head or as they are."""

    chunk: int  # in the list that the batch was built from
    sequence: int  # in the batch
    rows: list[int]  # among the batch's tokens, ascending
    head: str | None = None
    averaged: bool = False  # the rows become one before the head
    reduce: TopTokens | PromptLogprobs | None = None
    next_ids: tuple[int, ...] = ()  # for `PromptLogprobs`, the token that follows each row
    attention: tuple[int, int | None, int] | None = (
        None  # a layer, a head and a width: its weights are read instead
    )


class Context(NamedTuple):
    """A padded family has no block table. It finds a generation's keys and values by these, or computes them again."""

    key: int  # the same at every step of a sequence, and for all of its beams
    parent: int  # which of the last step's beams it continues
    ids: list[int]  # all of the decoder's tokens
    source: list[int]  # what an encoder-decoder's encoder reads


@dataclass(slots=True)
class Batch:
    """Sequences lie end to end, and those that share an adapter are neighbours. Each beam is a sequence."""

    token_ids: np.ndarray  # [tokens]; ~n stands for the n-th token that the step before this one samples
    positions: np.ndarray  # [tokens]
    segment_ids: np.ndarray  # [tokens]
    query_starts: np.ndarray  # [sequences + 1]: where each sequence's tokens start
    lengths: np.ndarray  # [sequences]: with the tokens that came before these
    adapter_slots: np.ndarray  # [sequences]
    # The block table, empty without a KV cache. Sequence n has pages[page_starts[n] : page_starts[n + 1]].
    page_starts: np.ndarray
    pages: np.ndarray
    kv_slots: np.ndarray  # [tokens]: where each token's key and value go
    reads: list[Read] = field(default_factory=list)
    sampling: list[SamplingBatch] = field(default_factory=list)
    contexts: dict[int, Context] = field(default_factory=dict)  # by sequence
    kv_copies: np.ndarray | None = None  # [2, slots]: from and to, all at once and before the step

    @property
    def queries(self) -> np.ndarray:
        """[sequences]: how many tokens each has in this step."""
        return self.query_starts[1:] - self.query_starts[:-1]

    def select(self, chosen: np.ndarray) -> "Batch":
        """The backbone's inputs for the sequences at which `chosen` is true."""
        tokens, pages = np.repeat(chosen, self.queries), np.diff(self.page_starts)
        return Batch(
            self.token_ids[tokens], self.positions[tokens], self.segment_ids[tokens],
            _starts(self.queries[chosen].tolist()), self.lengths[chosen], self.adapter_slots[chosen],
            _starts(pages[chosen].tolist()), self.pages[np.repeat(chosen, pages)], self.kv_slots[tokens],
        )  # fmt: skip

    def last_tokens(self) -> "Batch":
        """A decode step that runs each sequence's last token again."""
        last = self.query_starts[1:] - 1
        return Batch(
            self.token_ids[last], self.positions[last], self.segment_ids[last], _starts([1] * len(last)),
            self.lengths, self.adapter_slots, self.page_starts, self.pages, self.kv_slots[last],
        )  # fmt: skip


@dataclass(slots=True)
class StepOutput:
    reads: list[np.ndarray]  # [rows, outputs] for each of the batch's `reads`
    choices: list[np.ndarray]  # [lines, columns] for each of its `sampling`, as `Sampler` describes


@dataclass(frozen=True)
class BatchFormat:
    """What building a batch needs to know of the base."""

    page_tokens: int = 0  # 0 without a paged KV cache
    vocabulary: int = 0  # tokens that its language model can write
    padded: bool = False
    encoder_decoder: bool = False
    # RoBERTa and its kin count positions from their padding index, and do not count padding.
    padding_position: int | None = None


def build_batch(chunks: list[Chunk], form: BatchFormat) -> Batch:
    """The chunks must be in order of adapter slot. No sequence is changed, so a step can be built again in parts."""
    ids: list[int] = []
    slots: list[int] = []
    queries, lengths, page_counts = [], [], []
    pages = array("i")
    segments: list[tuple[int, list[int]]] = []
    turns: list[Turn] = []
    reads, contexts, copies = [], {}, []
    for number, chunk in enumerate(chunks):
        sequence, tokens, last, draft, draft_lines = chunk
        work, first, row = sequence.work, sequence.computed, len(ids)
        lines = work.state.lines(sequence.unseen) if last and work.state else ()
        if sequence.rows_read < len(sequence.rows) and (read := _read(chunk, number, len(slots), row)):
            reads.append(read)
        if form.padded:
            for at, line in enumerate(lines, len(slots)):
                contexts[at] = Context(sequence.key, line.parent, line.text.tolist(), work.ids)
        tables = [sequence.pages]
        if lines and (form.encoder_decoder or (sequence.width > 1 and sequence.has_forked)):
            if form.page_tokens:
                beam_ids, tables, own_copies = beam_layout.lay_out(chunk, lines, form.page_tokens)
                copies.append(own_copies)
            else:
                beam_ids, tokens = [[line.text[-1]] for line in lines], 1
            ids += chain(*beam_ids)
            queries += [tokens] * len(lines)
            lengths += [len(lines[0].text) if form.padded else len(sequence.ids)] * len(lines)
            slots += [sequence.adapter_slot] * len(lines)
        else:
            ids += sequence.ids[first : first + tokens]
            ids += draft
            queries.append(tokens + len(draft))
            lengths.append(first + tokens + len(draft))
            slots.append(sequence.adapter_slot)
        if draft:
            turns.append((number, sequence, [*lines, *draft_lines], range(row, len(ids))))
        elif lines:
            turns.append((number, sequence, lines, range(row + tokens - 1, len(ids), tokens)))
        if form.page_tokens:
            for table in tables:
                pages += table
                page_counts.append(len(table))
        if work.type_ids:
            lead = [0] * (len(sequence.ids) - len(work.type_ids))
            segments.append((row, (lead + work.type_ids)[first : first + tokens]))

    batch = lay_out(ids, queries, lengths, slots, pages, page_counts, form.page_tokens)
    for row, type_ids in segments:
        batch.segment_ids[row : row + len(type_ids)] = type_ids
    if form.padding_position is not None and not form.padded:
        prompted = [
            bool((a := chunk.sequence.request.adapter) and a.traits.prompt_tokens) for chunk in chunks
        ]
        _skip_padding(batch, form.padding_position, prompted)
    batch.reads, batch.contexts = reads, contexts
    batch.kv_copies = np.concatenate(copies, axis=1) if copies else None
    batch.sampling = build_sampling(turns, form.vocabulary)
    return batch


def batch_of_texts(texts: list[list[int]], form: BatchFormat) -> Batch:
    """Whole texts on the bare base, in pages from the first on, with every row read."""
    counts = [len(text) for text in texts]
    page_counts = [-(-count // form.page_tokens) for count in counts] if form.page_tokens else []
    pages = array("i", range(sum(page_counts)))
    batch = lay_out(
        list(chain(*texts)), counts, counts, [-1] * len(texts), pages, page_counts, form.page_tokens
    )
    if form.padding_position is not None:
        _skip_padding(batch, form.padding_position, [False] * len(texts))
    edges = batch.query_starts.tolist()
    reads = [Read(n, n, list(range(edges[n], edges[n + 1]))) for n in range(len(texts))]
    return dataclasses.replace(batch, reads=reads)


def rows_due(chunk: Chunk) -> int:
    """How many of the sequence's rows are read by the end of the chunk."""
    return bisect.bisect_left(chunk.sequence.rows, chunk.sequence.computed + chunk.tokens)


def _read(chunk: Chunk, number: int, entry: int, first_row: int) -> Read | None:
    sequence, work = chunk.sequence, chunk.sequence.work
    positions = sequence.rows[sequence.rows_read : rows_due(chunk)]
    if not positions:
        return None
    rows = [position + first_row - sequence.computed for position in positions]
    scored = isinstance(work.reduce, PromptLogprobs)
    next_ids = tuple(sequence.ids[position + 1] for position in positions) if scored else ()
    attention = (*work.attention, len(sequence.ids)) if work.attention else None
    return Read(number, entry, rows, work.head, sequence.averaged, work.reduce, next_ids, attention)


def lay_out(
    ids: list[int],
    queries: list[int],
    lengths: list[int],
    slots: list[int],
    pages: "array[int]",
    page_counts: list[int],
    page_tokens: int,
) -> Batch:
    starts, ends = _starts(queries), np.array(lengths, dtype=np.int32)
    owners = np.repeat(np.arange(len(queries)), starts[1:] - starts[:-1])
    positions = np.arange(len(ids), dtype=np.int32) + (ends - starts[1:])[owners]
    page_starts, table = _starts(page_counts or [0] * len(queries)), np.array(pages, dtype=np.int32)
    kv_slots = np.full(len(ids), -1, dtype=np.int32)
    if page_tokens:
        page, within = np.divmod(positions, page_tokens)
        kv_slots = table[page_starts[owners] + page] * page_tokens + within
    return Batch(
        np.array(ids, dtype=np.int64), positions, np.zeros(len(ids), dtype=np.int32), starts, ends,
        np.array(slots, dtype=np.int64), page_starts, table, kv_slots,
    )  # fmt: skip


def _skip_padding(batch: Batch, padding: int, prompted: list[bool]) -> None:
    """With a tuned prompt, transformers is given no ids, so it counts every token."""
    queries = batch.queries
    counted = (batch.token_ids != padding) | np.repeat(prompted, queries)
    totals = np.concatenate([[0], counted.cumsum()])
    before = np.repeat(batch.lengths - queries - totals[batch.query_starts[:-1]], queries)
    batch.positions = ((totals[1:] + before) * counted + padding).astype(np.int32)


def _starts(counts: list[int]) -> np.ndarray:
    return np.fromiter(accumulate(counts, initial=0), np.int32, len(counts) + 1)
