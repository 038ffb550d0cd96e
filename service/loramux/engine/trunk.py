"""The layers that every task and adapter share, run on a batch packed into one row."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from loramux.adapters.adapter import Adapter
from loramux.engine.layers.attention import KvStore, PackedAttention, Span
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.convert import convert_layers
from loramux.engine.layers.edits import edited
from loramux.engine.layers.linear import Linear, LowRankSlot
from loramux.engine.layers.low_rank import LowRankPlanner, Run


class Piece(NamedTuple):
    """Some consecutive tokens of one sequence. An adapter's virtual tokens count as the sequence's first."""

    ids: Sequence[int]
    past: int = 0  # tokens before these, whose keys and values are stored or are a tuned prefix
    adapter: Adapter | None = None
    type_ids: Sequence[int] | None = None
    pages: Sequence[int] = ()


class Trunk:
    def __init__(self, model: Any, quantization: str, backend: Backend) -> None:
        self.model = model
        self.backend = backend
        prefix = f"{self.model.base_model_prefix}."
        layers = convert_layers(model, lambda _: quantization, backend)
        self.layers = {prefix + name: layer for name, layer in layers.items()}
        self._slot, self._planner = LowRankSlot(), LowRankPlanner(backend)
        for index, layer in enumerate(layer for layer in layers.values() if isinstance(layer, Linear)):
            layer.index, layer.low_rank = index, self._slot
        self.embedding = self.model.get_input_embeddings()
        self._segments = getattr(self.model.config, "type_vocab_size", 0) > 1
        self.takes_cache = bool(
            {"cache", "past_key_values"} & inspect.signature(model.forward).parameters.keys()
        )
        # RoBERTa and its kin count positions from their padding index, and do not count padding.
        self.padding_position: int | None = getattr(getattr(model, "embeddings", None), "padding_idx", None)

    def __call__(self, pieces: Sequence[Piece], store: KvStore | None) -> Tensor:
        """The pieces' outputs end to end, [tokens, hidden]. A decoder's keys and values go into `store`."""
        spans, runs = [], list[Run]()
        start = 0
        for piece in pieces:
            prefix = piece.adapter.prefix if piece.adapter and not store else None
            spans.append(Span(start, len(piece.ids), piece.past, piece.pages, prefix))
            joins = runs and runs[-1].adapter is piece.adapter
            runs.append(Run(runs.pop().start if joins else start, start + len(piece.ids), piece.adapter))
            start += len(piece.ids)

        table = np.zeros(
            (3, 1, start), dtype=np.int64
        )  # ids, positions and segments, sent to the device as one
        for piece, span in zip(pieces, spans, strict=True):
            columns = table[:, 0, span.start : span.start + span.queries]
            columns[0], columns[1], columns[2] = piece.ids, self._positions(piece), piece.type_ids or 0
        ids, positions, type_ids = self.backend.integers(table)
        extras: dict[str, Any] = {"use_cache": False} if self.takes_cache else {}
        if self._segments:
            extras["token_type_ids"] = type_ids

        self._slot.current = self._planner.plan(runs)
        try:
            with edited(self.layers, runs):
                embeddings = self.embedding(ids)
                for piece, span in zip(pieces, spans, strict=True):
                    if piece.adapter and piece.adapter.prompt is not None:
                        prompt = piece.adapter.prompt[piece.past : piece.past + span.queries]
                        embeddings[0, span.start : span.start + len(prompt)] = prompt
                packed = PackedAttention(spans, store, self.backend)
                return self.model(inputs_embeds=embeddings, position_ids=positions, packed=packed, **extras)[
                    0
                ][0]
        finally:
            self._slot.current = None

    def release(self) -> None:
        """Lets go of the last step's adapters."""
        self._planner.release()

    def _positions(self, piece: Piece) -> np.ndarray:
        padding = self.padding_position
        if padding is None:
            return np.arange(piece.past, piece.past + len(piece.ids))
        counted = np.not_equal(piece.ids, padding) | bool(piece.adapter and piece.adapter.prompt is not None)
        return (counted.cumsum() + piece.past) * counted + padding
