"""Families that cannot be packed take a row for each sequence, on transformers' own attention and cache."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EncoderDecoderCache

from loramux.engine.lora.table import FlatAdapter, Run, runs_of
from loramux.engine.models.backbone import Backbone, relative_error
from loramux.engine.models.families import Shape, decoder_start
from loramux.engine.models.layers import Linear, Norm
from loramux.engine.models.padded_cache import PaddedCache


class Row(NamedTuple):
    ids: Sequence[int]
    adapter: FlatAdapter | None = None
    segment_ids: Sequence[int] | None = None


class PaddedModel(Backbone):
    # Layers whose input has no row for each sequence, such as those that DeBERTa gives its relative positions.
    _unbatched: frozenset[str] = frozenset()

    def calibrate(self, ids: list[int]) -> Tensor:
        for table in self.model.modules():
            if hasattr(
                table, "make_weights"
            ):  # NLLB's positions are a buffer, which has the checkpoint's type.
                table.weights = table.weights.to(self.backend.dtype)
                table.make_weights(len(table.weights), table.embedding_dim, table.padding_idx)
        return super().calibrate(ids)

    def lane(self, adapter: FlatAdapter | None) -> FlatAdapter | None:
        """Sequences share a batch if their lanes are the same: None, or an adapter that must run alone."""
        return adapter if adapter and any(self._changes(adapter, name) for name in self._unbatched) else None

    def read(self, rows: Sequence[Row]) -> list[Tensor]:
        """Each row's output, [tokens, hidden], for whole sequences that generate nothing."""
        ids, mask = self._padded([row.ids for row in rows])
        inputs = self._inputs(ids) | {"attention_mask": self.backend.inputs.integers(mask)}
        if self.segments > 1:
            segment_ids = [row.segment_ids or [0] * len(row.ids) for row in rows]
            inputs["token_type_ids"] = self._padded(segment_ids, fill=0)[0]
        with self._adapted(rows):
            hidden = self.model(**inputs)[0]
        return [output[: len(row.ids)] for output, row in zip(hidden, rows, strict=True)]

    def begin(
        self, rows: Sequence[Row], sources: Sequence[Sequence[int]]
    ) -> tuple[list[PaddedCache], Tensor]:
        """As `write`, for new rows. `sources` are what an encoder-decoder's encoder reads.

        Rows with a tuned prefix must all have the same one, and be of one length.
        """
        adapter = rows[0].adapter
        prefix = adapter.read(adapter.spec.prefix) if adapter and adapter.spec.prefix else None
        own = PaddedCache.starting_with(prefix, len(rows), self.model.config)
        if self.shape is Shape.DECODER:
            return [own], self.write(rows, [own])
        prompts = [a.read(a.spec.prompt) if a and a.spec.prompt else None for _, a, _ in rows]
        ids, mask = self._padded(
            [
                [0] * (0 if p is None else len(p)) + list(source)
                for p, source in zip(prompts, sources, strict=True)
            ]
        )

        def add_prompts(_: nn.Module, args: Any, embeddings: Tensor) -> None:
            for own_embeddings, prompt in zip(embeddings, prompts, strict=True):
                if prompt is not None:
                    own_embeddings[: len(prompt)] = prompt

        encoder = self.model.encoder
        with self._adapted(rows), encoder.embed_tokens.register_forward_hook(add_prompts):
            encoded = encoder(input_ids=ids, attention_mask=self.backend.inputs.integers(mask))[0]
        caches = [own, PaddedCache(mask)]
        return caches, self.write(rows, caches, encoded)

    def write(self, rows: Sequence[Row], caches: list[PaddedCache], encoded: Tensor | None = None) -> Tensor:
        """Adds tokens to each row of the decoder. Returns [rows, tokens, hidden], padded on the left.

        `caches` are the decoder's own and, on an encoder-decoder, those of the encoder's output.
        """
        own = caches[0]
        ids, mask = self._padded([row.ids for row in rows], left=True)
        own.mask = np.concatenate([own.mask, mask], axis=1)
        positions = self.backend.inputs.integers((own.mask.cumsum(1)[:, -mask.shape[1] :] - 1).clip(0))
        inputs = {
            "input_ids": ids,
            "attention_mask": self.backend.inputs.integers(own.mask),
            "use_cache": True,
        }
        decoder, cache = self.model, own.cache
        with ExitStack() as stack:
            stack.enter_context(self._adapted(rows))
            if self.shape is Shape.ENCODER_DECODER:
                source = caches[1]
                decoder, cache = self.model.decoder, EncoderDecoderCache(own.cache, source.cache)
                if encoded is None:  # Once its keys and values are cached, only its shape is read.
                    encoded = ids.new_empty((*source.mask.shape, 0), dtype=self.backend.dtype)
                inputs["encoder_hidden_states"] = encoded
                inputs["encoder_attention_mask"] = self.backend.inputs.integers(source.mask)
                if table := getattr(decoder, "embed_positions", None):  # It takes no positions by row.
                    placed = _position_embeddings(table, positions, ids)
                    stack.enter_context(table.register_forward_hook(lambda *_: placed))
            elif "position_ids" in self._keywords:
                inputs["position_ids"] = positions
            return decoder(**inputs, **{self.cache_keyword or "cache": cache})[0]

    def prepare(self, texts: list[list[int]]) -> float:
        alone = [self._alone(ids) for ids in texts]
        error = relative_error(torch.cat(self._probe([Row(ids) for ids in texts])), torch.cat(alone))
        if self.shape is Shape.ENCODER:
            return error
        # Rows that began apart, then joined and changed places, must go on as each would alone.
        written = [self._shifted(ids) if self.shape is Shape.ENCODER_DECODER else ids for ids in texts]
        caches, _ = self.begin([Row(ids[:-1]) for ids in written[:-1]], texts[:-1])
        joining, _ = self.begin([Row(written[-1][:-1])], texts[-1:])
        for cache, other in zip(caches, joining, strict=True):
            cache.join(other)
            cache.select([len(texts) - 1, 0], self.backend.inputs)
        last = self.write([Row(written[-1][-1:]), Row(written[0][-1:])], caches)[:, 0]
        return max(relative_error(last, torch.stack([alone[-1][-1], alone[0][-1]])), error)

    def _left_in_float(self) -> set[str]:
        """Every table but the vocabulary's. A family may read one's weights directly, as DeBERTa does."""
        vocabulary = self.model.get_input_embeddings().weight
        return {
            name
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Embedding) and module.weight is not vocabulary
        }

    def _changes(self, adapter: FlatAdapter, name: str) -> bool:
        layer = self.layers[name]
        if isinstance(layer, Linear | Norm):
            return bool(adapter.spec.changed >> layer.row & 1)
        return name in adapter.spec.hooked

    def _probe(self, rows: list[Row]) -> list[Tensor]:
        """Reads the rows, and learns from how each layer is called whether adapters can change it."""
        plain: dict[str, bool] = {}
        unbatched = set()

        def note(name: str, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            plain[name] = (
                plain.get(name, True) and len(args) == 1 and not keywords and torch.is_tensor(args[0])
            )
            if plain[name] and (args[0].ndim < 2 or len(args[0]) != len(rows)):
                unbatched.add(name)

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(
                    layer.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
                )
            outputs = self.read(rows)
        linear = {name for name, layer in self.layers.items() if isinstance(layer, Linear)}
        self.adaptable = [name for name in self.layers if plain.get(name) or name in linear]
        self._unbatched = frozenset(unbatched | linear - plain.keys())
        return outputs

    def _alone(self, ids: list[int]) -> Tensor:
        return self.model(**self._inputs(self.backend.inputs.integers([ids])))[0][0]

    def _inputs(self, ids: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": ids} | ({"use_cache": False} if self.cache_keyword else {})
        if self.shape is Shape.ENCODER_DECODER:
            # Its classifiers read the decoder, which is given the text too.
            inputs["decoder_input_ids"] = F.pad(ids[:, :-1], (1, 0), value=decoder_start(self.model.config))
        return inputs

    def _shifted(self, ids: list[int]) -> list[int]:
        return [decoder_start(self.model.config), *ids[:-1]]

    def _adapted(self, rows: Sequence[Row]) -> AbstractContextManager[None]:
        lane = self.lane(rows[0].adapter)
        runs = (
            [Run(0, 1, lane)] if lane else runs_of([row.adapter for row in rows], list(range(len(rows) + 1)))
        )
        adapted = self.context.plan(self.layers, runs)
        self.backend.inputs.send()
        return adapted()

    def _padded(
        self, rows: Sequence[Sequence[int]], left: bool = False, fill: int | None = None
    ) -> tuple[Tensor, np.ndarray]:
        lengths = np.array([len(row) for row in rows])[:, None]
        mask = np.arange(lengths.max()) < lengths
        mask = mask[:, ::-1] if left else mask
        table = np.full(mask.shape, (self.padding_position or 0) if fill is None else fill)
        table[mask] = np.concatenate(rows)
        return self.backend.inputs.integers(table), mask


def _position_embeddings(table: Any, positions: Tensor, ids: Tensor) -> Tensor:
    rows = positions + getattr(table, "offset", 0)
    if isinstance(table, nn.Embedding):
        return F.embedding(rows, table.weight)
    return F.embedding(rows.masked_fill(ids == table.padding_idx, table.padding_idx), table.weights)  # NLLB
