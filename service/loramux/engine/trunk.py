"""The layers that every task and adapter share, run on a batch packed into one row."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter
from loramux.engine.families import Shape, kv_shape_of
from loramux.engine.layers.attention import IMPLEMENTATION, KvStore, PackedAttention, Span, Watch
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.convert import convert_layers
from loramux.engine.layers.decoder import FusedDecoder
from loramux.engine.layers.edits import edited
from loramux.engine.layers.encoder import FusedEncoder
from loramux.engine.layers.linear import Linear, LowRankSlot
from loramux.engine.layers.low_rank import LowRankPlanner, Run


class Piece(NamedTuple):
    """Some consecutive tokens of one sequence. An adapter's virtual tokens count as the sequence's first."""

    ids: Sequence[int]
    past: int = 0  # tokens before these, whose keys and values are stored or are a tuned prefix
    adapter: Adapter | None = None
    type_ids: Sequence[int] | None = None
    pages: Sequence[int] = ()
    watch: Watch | None = None
    wanted: Sequence[int] | None = None  # if set, an encoder may give NaN for its other rows


class Trunk:
    """A transformers model with our layers in it. Subclasses say how a batch goes through it."""

    def __init__(self, model: Any, shape: Shape, quantization: str, backend: Backend) -> None:
        self.model, self.shape, self.backend = model, shape, backend
        in_float = self._left_in_float()
        layers = convert_layers(model, lambda name: "none" if name in in_float else quantization, backend)
        self.layers = {f"{model.base_model_prefix}.{name}": layer for name, layer in layers.items()}
        self.adaptable = list(self.layers)  # the layers that an adapter may change
        self._slot, self._planner = LowRankSlot(), LowRankPlanner(backend)
        self._linears = [layer for layer in layers.values() if isinstance(layer, Linear)]
        for index, layer in enumerate(self._linears):
            layer.index, layer.low_rank = index, self._slot
        self.embedding = model.get_input_embeddings()
        self._segments = (getattr(model.config, "type_vocab_size", None) or 0) > 1
        self._keywords = inspect.signature(model.forward).parameters.keys()
        self.cache_keyword = next(
            (name for name in ("cache", "past_key_values") if name in self._keywords), None
        )
        # RoBERTa and its kin count positions from their padding index, and do not count padding.
        self.padding_position: int | None = getattr(getattr(model, "embeddings", None), "padding_idx", None)

    def calibrate(self, ids: list[int]) -> Tensor:
        """Quantizes the layers, by what they get from this text. Returns its output, [tokens, hidden]."""
        hidden = self._alone(ids)
        for layer in self._linears:
            if not layer.matrix:  # such as an expert that no token chose
                layer.convert(hidden.new_ones(layer.in_features))
        return hidden

    def prepare(self, texts: list[list[int]]) -> float:
        """Gets ready for batches. Returns how far a batch of these texts is from each run alone, as a ratio."""
        raise NotImplementedError

    def release(self) -> None:
        """Lets go of the last step's adapters."""
        self._planner.release()

    def _left_in_float(self) -> set[str]:
        """The names of the model's layers that no quantization touches."""
        return set()

    def _alone(self, ids: list[int]) -> Tensor:
        """As transformers runs one text."""
        raise NotImplementedError

    @contextmanager
    def _adapted(self, runs: Sequence[Run]) -> Iterator[None]:
        self._slot.current = self._planner.plan(runs)
        try:
            with edited(self.layers, runs):
                yield
        finally:
            self._slot.current = None


class PackedTrunk(Trunk):
    _fused_decoder: FusedDecoder | None = None
    _fused_encoder: FusedEncoder | None = None

    def __call__(self, pieces: Sequence[Piece], store: KvStore | None) -> Tensor:
        """The pieces' outputs end to end, [tokens, hidden]. A decoder's keys and values go into `store`."""
        spans = []
        start = 0
        for piece in pieces:
            prefix = piece.adapter.prefix if piece.adapter and not store else None
            spans.append(Span(start, len(piece.ids), piece.past, piece.pages, prefix, piece.watch))
            start += len(piece.ids)

        table = np.zeros((3, 1, start), dtype=np.int64)  # ids, positions and segments, to be sent as one
        for piece, span in zip(pieces, spans, strict=True):
            columns = table[:, 0, span.start : span.start + span.queries]
            columns[0], columns[1], columns[2] = piece.ids, self._positions(piece), piece.type_ids or 0
        ids, positions, type_ids = self.backend.integers(table)
        inputs = {"position_ids": positions} | ({"token_type_ids": type_ids} if self._segments else {})

        with self._adapted(runs_of([(piece.adapter, len(piece.ids)) for piece in pieces])):
            embeddings = self.embedding(ids)
            for piece, span in zip(pieces, spans, strict=True):
                if piece.adapter and piece.adapter.prompt is not None:
                    prompt = piece.adapter.prompt[piece.past : piece.past + span.queries]
                    embeddings[0, span.start : span.start + len(prompt)] = prompt
            low_rank = self._slot.current
            fusable = all(self.layers.keys().isdisjoint(p.adapter.edits) for p in pieces if p.adapter)
            if self._fused_encoder and fusable and all(s.prefix is None and not s.watch for s in spans):
                x = self.model.embeddings(input_ids=None, inputs_embeds=embeddings, **inputs)[0]
                wanted = [range(len(p.ids)) if p.wanted is None else p.wanted for p in pieces]
                return self._fused_encoder(x, [span.queries for span in spans], wanted, low_rank)
            packed = PackedAttention(spans, store, self.backend)
            hidden = None
            if self._fused_decoder and fusable and store:
                hidden = self._fused_decoder(embeddings, positions, packed, store, low_rank)
            if hidden is None:
                no_cache = {"use_cache": False} if self.cache_keyword else {}
                hidden = self.model(inputs_embeds=embeddings, packed=packed, **inputs, **no_cache)[0]
        return hidden[0]

    def prepare(self, texts: list[list[int]]) -> float:
        alone = torch.cat([self._alone(ids) for ids in texts])
        self.model.set_attn_implementation(IMPLEMENTATION)
        if self.backend.kernels and FusedDecoder.fits(self.model):
            self._fused_decoder = FusedDecoder(self.model, self.backend.kernels)
        if self.backend.kernels and FusedEncoder.fits(self.model):
            self._fused_encoder = FusedEncoder(self.model, self.backend.kernels)
        store = None
        if self.shape is Shape.DECODER:
            store = KvStore(kv_shape_of(self.model.config), len(texts), 256, self.backend)
        return relative_error(
            self([Piece(ids, pages=[page]) for page, ids in enumerate(texts)], store), alone
        )

    def _alone(self, ids: list[int]) -> Tensor:
        return self.model(inputs_embeds=self.embedding(self.backend.integers([ids])))[0][0]

    def _positions(self, piece: Piece) -> np.ndarray:
        padding = self.padding_position
        if padding is None:
            return np.arange(piece.past, piece.past + len(piece.ids))
        counted = np.not_equal(piece.ids, padding) | bool(piece.adapter and piece.adapter.prompt is not None)
        return (counted.cumsum() + piece.past) * counted + padding


def runs_of(parts: Sequence[tuple[Adapter | None, int]]) -> list[Run]:
    """Each part is an adapter and its number of units. Neighbours that share an adapter are joined."""
    runs: list[Run] = []
    stop = 0
    for adapter, units in parts:
        start = runs.pop().start if runs and runs[-1].adapter is adapter else stop
        stop += units
        runs.append(Run(start, stop, adapter))
    return runs


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.is_meta:
        return 0.0
    return float((actual - expected).float().norm() / expected.float().norm())
