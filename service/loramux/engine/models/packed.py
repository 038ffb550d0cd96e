"""A backbone that takes a batch as one row of tokens, with no padding."""

from collections.abc import Callable
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from loramux.engine.attention.interface import IMPLEMENTATION, PackedAttention
from loramux.engine.attention.kv_cache import KvCache
from loramux.engine.batch import Batch, BatchFormat, batch_of_texts
from loramux.engine.kernels.stack import FusedBlocks
from loramux.engine.kernels.twins.attention import slots_of
from loramux.engine.lora.bottlenecks import with_bottlenecks
from loramux.engine.lora.table import FlatAdapter, runs_of
from loramux.engine.models import blocks
from loramux.engine.models.backbone import Backbone, Forward, relative_error
from loramux.engine.models.families import Shape
from loramux.engine.models.layers import Layers
from loramux.engine.transfer import TokenIds
from loramux.errors import StartupError

_Watches = dict[int, tuple[int, int | None]]


class PackedBackbone(Backbone):
    """A sequence runs through the fused blocks if they can serve it, and else through the model's own layers.

    That depends on the sequence alone, so its neighbours neither slow it nor change its arithmetic.
    """

    _fused: FusedBlocks | None = None
    _kv_cache: KvCache | None = None

    def prepare(self, texts: list[list[int]]) -> float:
        self._texts, self._expected = texts, [self._alone(ids) for ids in texts]
        self.model.set_attn_implementation(IMPLEMENTATION)
        kv_cache = None
        if self.shape is Shape.DECODER:
            kv_cache = KvCache(self.kv_shape, 4 * len(texts), 16, self.backend.device, self.backend.dtype)
        self._kv_cache = kv_cache
        error = self.batch_error()
        parts = blocks.describe(self.model, self.backend.group)
        if parts and (fused := self.backend.kernels.fuse(parts.stack)):
            inside = {row for block in parts.stack.blocks for row in block.rows()}
            outside = {
                name: one for name, one in self.layers.items() if getattr(one, "row", None) not in inside
            }
            self._fused, self._embed, self._outside_blocks = fused, parts.embed, Layers(outside)
            self.attach(kv_cache, 0, 0)
            error = max(error, self.batch_error())
        return error

    def batch_error(self) -> float:
        """As `prepare`, for a prefill and then a decode step. It overwrites the KV cache's first pages."""
        kv_cache = self._kv_cache
        form = BatchFormat(kv_cache.page_tokens if kv_cache else 0, padding_position=self.padding_position)
        batch = batch_of_texts(self._texts, form)
        if kv_cache and batch.kv_slots.max() >= kv_cache.tensor.shape[2]:
            raise StartupError("The KV cache cannot hold three short texts. Raise `kv_cache_bytes`.")
        error = relative_error(self._run(batch), torch.cat(self._expected))
        if kv_cache:
            last_rows = torch.stack([rows[-1] for rows in self._expected])
            error = max(error, relative_error(self._run(batch.last_tokens()), last_rows))
        return error

    def attach(self, kv_cache: KvCache | None, max_tokens: int, max_sequences: int) -> None:
        self._kv_cache = kv_cache
        if self._fused:
            self._fused.attach(kv_cache, max_tokens, max_sequences)

    def copy_kv(self, sources: Tensor, targets: Tensor) -> None:
        assert self._kv_cache
        for layer in self._kv_cache.tensor:  # one at a time, to bound the temporary
            layer.index_copy_(1, targets, layer.index_select(1, sources))

    def plan(self, batch: Batch, adapters: list[FlatAdapter | None]) -> Forward:
        self._check_segments(batch)
        watches = {read.sequence: read.attention[:2] for read in batch.reads if read.attention}
        wanted = None
        if not self._kv_cache:
            wanted = np.zeros(len(batch.token_ids), dtype=bool)
            wanted[[row for read in batch.reads for row in read.rows]] = True
        fusable = [self._fusable(adapter) and n not in watches for n, adapter in enumerate(adapters)]
        if all(fusable):
            return self._plan_fused(batch, adapters, wanted)
        if not any(fusable):
            return self._plan_unfused(batch, adapters, watches)

        chosen = np.array(fusable)
        rows, others = np.repeat(chosen, batch.queries), np.flatnonzero(~chosen).tolist()
        fused = self._plan_fused(
            batch.select(chosen), list(compress(adapters, fusable)), None if wanted is None else wanted[rows]
        )
        own_watches = {at: watches[n] for at, n in enumerate(others) if n in watches}
        unfused = self._plan_unfused(batch.select(~chosen), [adapters[n] for n in others], own_watches)
        order = self.backend.inputs.add(np.argsort(np.argsort(~rows, kind="stable")))

        def forward(previous: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
            (first, _), (second, weights) = fused(previous), unfused(previous)
            return torch.cat([first, second]).index_select(0, order), {
                others[at]: w for at, w in weights.items()
            }

        return forward

    def _fusable(self, adapter: FlatAdapter | None) -> bool:
        if not (self._fused and adapter):
            return bool(self._fused)
        spec = adapter.spec
        if spec.bottlenecks or spec.scaled_inputs & self._fused.unscalable:
            return False
        return spec.prefix is None or bool(self._kv_cache)

    def _plan_fused(
        self, batch: Batch, adapters: list[FlatAdapter | None], wanted: np.ndarray | None
    ) -> Forward:
        assert self._fused
        runs = runs_of(adapters, batch.query_starts.tolist())
        run_blocks = self._fused.plan(batch, runs, wanted)
        adapted, begin = self.context.plan(self._outside_blocks, runs), self._plan_inputs(batch, adapters)

        def forward(previous: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
            with adapted():
                x = self._embed(*begin(previous))[0]
            return run_blocks(x), {}

        return forward

    def _plan_unfused(self, batch: Batch, adapters: list[FlatAdapter | None], watches: _Watches) -> Forward:
        prefixes = {
            n: adapter.read(adapter.spec.prefix)
            for n, adapter in enumerate(adapters)
            if adapter and adapter.spec.prefix and not self._kv_cache
        }
        packed = PackedAttention(batch, self._kv_cache, self.backend.kernels, prefixes, watches)
        runs = runs_of(adapters, batch.query_starts.tolist())
        adapted, begin = self.context.plan(self.layers, runs), self._plan_inputs(batch, adapters)

        def forward(previous: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
            with adapted(), with_bottlenecks(self.layers, runs, self.backend.kernels):
                embeddings, inputs = begin(previous)
                no_cache = {"use_cache": False} if self.cache_keyword else {}
                hidden = self.model(inputs_embeds=embeddings, packed=packed, **inputs, **no_cache)[0][0]
            return hidden, packed.weights

        return forward

    def _plan_inputs(
        self, batch: Batch, adapters: list[FlatAdapter | None]
    ) -> Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]:
        """The function gives the tokens' embeddings and the model's other inputs, with virtual tokens put in place."""
        staged, kv_cache = self.backend.inputs, self._kv_cache
        ids = TokenIds(batch.token_ids[None], staged)
        inputs = {"position_ids": staged.add(batch.positions[None])}
        if self.segments > 1:
            inputs["token_type_ids"] = staged.add(batch.segment_ids[None])
        prompts, prefixes = [], []
        for n, adapter in enumerate(adapters):
            if adapter and (adapter.spec.prompt or adapter.spec.prefix):
                start, stop = batch.query_starts[n : n + 2].tolist()
                past = int(batch.lengths[n]) - (stop - start)
                if adapter.spec.prompt and past < adapter.spec.traits.prompt_tokens:
                    prompts.append((start, adapter.read(adapter.spec.prompt)[past : past + stop - start]))
                # Past this point, a tuned prefix's keys and values are in the sequence's pages already.
                if adapter.spec.prefix and kv_cache and past == adapter.spec.traits.prefix_tokens:
                    slots = staged.add(slots_of(batch, n, kv_cache.page_tokens)[:past])
                    prefixes.append((kv_cache.tensor, slots, adapter.read(adapter.spec.prefix)))

        def begin(previous: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            embeddings = self.embedding(ids.resolve(previous))
            for row, prompt in prompts:
                embeddings[0, row : row + len(prompt)] = prompt
            for cache, slots, prefix in prefixes:
                cache.index_copy_(2, slots, prefix)
            return embeddings, inputs

        return begin

    def _run(self, batch: Batch) -> Tensor:
        self.backend.inputs.begin()
        forward = self.plan(batch, [None] * len(batch.lengths))
        self.backend.inputs.send()
        return forward(torch.empty(0))[0]

    def _alone(self, ids: list[int]) -> Tensor:
        return self.model(inputs_embeds=self.embedding(self.backend.inputs.integers([ids])))[0][0]
