"""A trunk that takes a row for each sequence."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from loramux.adapters.adapter import Adapter
from loramux.engine.families import Shape, decoder_start
from loramux.engine.layers.linear import Linear
from loramux.engine.layers.low_rank import Run
from loramux.engine.padded.memory import Memory
from loramux.engine.trunk import Piece, Trunk, relative_error, runs_of


class PaddedTrunk(Trunk):
    # Layers whose input has no row for each sequence, such as those that DeBERTa gives its relative positions.
    _unbatched: frozenset[str] = frozenset()

    def lane(self, adapter: Adapter | None) -> Adapter | None:
        """Sequences share a batch if their lanes are the same: None, or an adapter that must run alone."""
        return adapter if adapter and any(self._changes(adapter, name) for name in self._unbatched) else None

    def read(self, pieces: Sequence[Piece]) -> list[Tensor]:
        """Each piece's output, [tokens, hidden], for whole sequences that generate nothing."""
        ids, mask = self._padded([piece.ids for piece in pieces])
        inputs = self._inputs(ids) | {"attention_mask": self.backend.integers(mask)}
        if self._segments:
            inputs["token_type_ids"] = self._padded([p.type_ids or [0] * len(p.ids) for p in pieces], fill=0)[
                0
            ]
        with self._adapted(self._runs(pieces)):
            hidden = self.model(**inputs)[0]
        return [row[: len(piece.ids)] for row, piece in zip(hidden, pieces, strict=True)]

    def begin(self, pieces: Sequence[Piece], sources: Sequence[Sequence[int]]) -> tuple[list[Memory], Tensor]:
        """As `write`, for new rows. `sources` are what an encoder-decoder's encoder reads.

        Rows with a tuned prefix must all have the same one, and be of one length.
        """
        adapter = pieces[0].adapter
        own = Memory.starting_with(adapter.prefix if adapter else None, len(pieces))
        if self.shape is Shape.DECODER:
            return [own], self.write(pieces, [own])
        prompts = [piece.adapter.prompt if piece.adapter else None for piece in pieces]
        ids, mask = self._padded(
            [
                [0] * (0 if p is None else len(p)) + list(source)
                for p, source in zip(prompts, sources, strict=True)
            ]
        )
        with self._adapted(self._runs(pieces)):
            embeddings = self.model.encoder.embed_tokens(ids)
            for row, prompt in zip(embeddings, prompts, strict=True):
                if prompt is not None:
                    row[: len(prompt)] = prompt
            encoded = self.model.encoder(
                inputs_embeds=embeddings, attention_mask=self.backend.integers(mask)
            )[0]
        memories = [own, Memory(mask)]
        return memories, self.write(pieces, memories, encoded)

    def write(self, pieces: Sequence[Piece], memories: list[Memory], encoded: Tensor | None = None) -> Tensor:
        """Adds a piece to each row of the decoder. Returns [rows, tokens, hidden], padded on the left.

        `memories` are the decoder's own and, on an encoder-decoder, those of the encoder's output.
        """
        own = memories[0]
        ids, mask = self._padded([piece.ids for piece in pieces], left=True)
        own.mask = np.concatenate([own.mask, mask], axis=1)
        positions = self.backend.integers((own.mask.cumsum(1)[:, -mask.shape[1] :] - 1).clip(0))
        inputs = {"input_ids": ids, "attention_mask": self.backend.integers(own.mask), "use_cache": True}
        decoder, cache = self.model, own.cache
        with ExitStack() as stack:
            stack.enter_context(self._adapted(self._runs(pieces)))
            if self.shape is Shape.ENCODER_DECODER:
                source = memories[1]
                decoder, cache = self.model.decoder, EncoderDecoderCache(own.cache, source.cache)
                if encoded is None:  # Once its keys and values are cached, only its shape is read.
                    encoded = ids.new_empty((*source.mask.shape, 0), dtype=self.backend.dtype)
                inputs["encoder_hidden_states"] = encoded
                inputs["encoder_attention_mask"] = self.backend.integers(source.mask)
                if table := getattr(decoder, "embed_positions", None):  # BART takes no positions by row.
                    placed = F.embedding(positions + table.offset, table.weight)
                    stack.enter_context(table.register_forward_hook(lambda *_: placed))
            elif "position_ids" in self._keywords:
                inputs["position_ids"] = positions
            return decoder(**inputs, **{self.cache_keyword or "cache": cache})[0]

    def prepare(self, texts: list[list[int]]) -> float:
        alone = [self._alone(ids) for ids in texts]
        error = relative_error(torch.cat(self._probe([Piece(ids) for ids in texts])), torch.cat(alone))
        if self.shape is Shape.ENCODER:
            return error
        # Rows that began apart, then joined and changed places, must go on as each would alone.
        written = [self._shifted(ids) if self.shape is Shape.ENCODER_DECODER else ids for ids in texts]
        memories, _ = self.begin([Piece(ids[:-1]) for ids in written[:-1]], texts[:-1])
        joining, _ = self.begin([Piece(written[-1][:-1])], texts[-1:])
        for memory, other in zip(memories, joining, strict=True):
            memory.join(other)
            memory.select([len(texts) - 1, 0], self.backend)
        last = self.write([Piece(written[-1][-1:]), Piece(written[0][-1:])], memories)[:, 0]
        return max(relative_error(last, torch.stack([alone[-1][-1], alone[0][-1]])), error)

    def _left_in_float(self) -> set[str]:
        """Every table but the vocabulary's. A family may read one's weights directly, as DeBERTa does."""
        vocabulary = self.model.get_input_embeddings().weight
        return {
            name
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Embedding) and module.weight is not vocabulary
        }

    def _changes(self, adapter: Adapter, name: str) -> bool:
        layer, low_rank = self.layers[name], adapter.low_rank
        rank = low_rank.layout[layer.index, 1] if low_rank and isinstance(layer, Linear) else 0
        return name in adapter.edits or bool(rank)

    def _probe(self, pieces: list[Piece]) -> list[Tensor]:
        """Reads the pieces, and learns from how each layer is called whether adapters can change it."""
        plain: dict[str, bool] = {}
        unbatched = set()

        def note(name: str, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            plain[name] = plain.get(name, True) and len(args) == 1 and not keywords
            if plain[name] and (args[0].ndim < 2 or len(args[0]) != len(pieces)):
                unbatched.add(name)

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(
                    layer.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
                )
            outputs = self.read(pieces)
        linear = {name for name, layer in self.layers.items() if isinstance(layer, Linear)}
        self.adaptable = [name for name in self.layers if plain.get(name) or name in linear]
        self._unbatched = frozenset(unbatched | linear - plain.keys())
        return outputs

    def _alone(self, ids: list[int]) -> Tensor:
        return self.model(**self._inputs(self.backend.integers([ids])))[0][0]

    def _inputs(self, ids: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": ids} | ({"use_cache": False} if self.cache_keyword else {})
        if self.shape is Shape.ENCODER_DECODER:
            # Its classifiers read the decoder, which is given the text too.
            inputs["decoder_input_ids"] = F.pad(ids[:, :-1], (1, 0), value=decoder_start(self.model.config))
        return inputs

    def _shifted(self, ids: list[int]) -> list[int]:
        return [decoder_start(self.model.config), *ids[:-1]]

    def _runs(self, pieces: Sequence[Piece]) -> list[Run]:
        lane = self.lane(pieces[0].adapter)
        return [Run(0, 1, lane)] if lane else runs_of([(piece.adapter, 1) for piece in pieces])

    def _padded(
        self, rows: Sequence[Sequence[int]], left: bool = False, fill: int | None = None
    ) -> tuple[Tensor, np.ndarray]:
        lengths = np.array([len(row) for row in rows])[:, None]
        mask = np.arange(lengths.max()) < lengths
        mask = mask[:, ::-1] if left else mask
        table = np.full(mask.shape, (self.padding_position or 0) if fill is None else fill)
        table[mask] = np.concatenate(rows)
        return self.backend.integers(table), mask
