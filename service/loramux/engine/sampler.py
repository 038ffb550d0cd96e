"""Logits to the next tokens, on the device. Its operations do not grow with the lines, and none waits."""

import numpy as np
import torch
from torch import Tensor

from loramux.engine.sampling_batch import SamplingBatch, Sparse
from loramux.engine.transfer import Inputs, TokenIds
from loramux.tasks.work import IMPOSSIBLE


class Sampler:
    """Making one adds its arrays to the step's inputs."""

    def __init__(self, batch: SamplingBatch, inputs: Inputs) -> None:
        def add(values: np.ndarray | None) -> Tensor | None:
            return None if values is None else inputs.add(values)

        def add_sparse(sparse: Sparse | None) -> tuple[Tensor, TokenIds, Tensor] | None:
            if sparse is None:
                return None
            return inputs.add(sparse.lines), TokenIds(sparse.ids, inputs), inputs.add(sparse.values)

        self._batch = batch
        self._repetition, self._biases, self._forced = map(
            add_sparse, (batch.repetition, batch.biases, batch.forced)
        )
        self._masked, self._masks, self._drawn, self._draws = map(
            add, (batch.masked, batch.masks, batch.drawn, batch.draws)
        )

    def __call__(self, logits: Tensor, previous: Tensor) -> Tensor:
        """[lines, vocabulary] to [lines, columns]. `previous` has the tokens that the last step sampled.

        A row is as `Choice.from_row` reads it. For beams it is the best tokens' scores, then their ids, then their
        log-probabilities.
        """
        logits = logits.float()
        logprobs = logits.log_softmax(-1)
        if count := self._batch.candidates:
            best, ids = self._adjust(logprobs.clone(), previous).topk(min(count, logits.shape[1]))
            return torch.cat([best.clamp(min=IMPOSSIBLE), ids, logprobs.gather(1, ids)], dim=1)
        logits = self._adjust(logits.contiguous(), previous)
        chosen = _argmax(logits)
        if self._drawn is not None and self._draws is not None:
            drawn = _draw(logits.index_select(0, self._drawn), self._draws, self._batch.truncates)
            chosen.index_copy_(0, self._drawn, drawn)
        columns = [chosen[:, None], logprobs.gather(1, chosen[:, None])]
        if self._batch.alternatives:
            columns += logprobs.topk(self._batch.alternatives)
        return torch.cat(columns, dim=1)

    def _adjust(self, logits: Tensor, previous: Tensor) -> Tensor:
        """In place."""
        flat, size = logits.view(-1), logits.shape[1]
        if self._repetition:
            lines, ids, penalties = self._repetition
            places = lines * size + ids.resolve(previous)
            before = flat.index_select(0, places)
            flat.index_copy_(0, places, torch.where(before < 0, before * penalties, before / penalties))
        if self._biases:
            lines, ids, biases = self._biases
            flat.index_add_(0, lines * size + ids.resolve(previous), biases)
        if self._masked is not None and self._masks is not None:
            bits = self._masks[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)
            banned = (bits & 1).flatten(1)[:, :size] == 0
            rows = logits.index_select(0, self._masked).masked_fill_(banned, -torch.inf)
            logits.index_copy_(0, self._masked, rows)
        if self._forced:
            lines, ids, zeros = self._forced
            logits.index_fill_(0, lines, -torch.inf)
            flat.index_copy_(0, lines * size + ids.resolve(previous), zeros)
        return logits


def _draw(logits: Tensor, settings: Tensor, truncates: bool) -> Tensor:
    """Each line brings its own uniform draw, which picks a token from the cumulative probabilities."""
    size = logits.shape[1]
    temperature, top_p, top_k, min_p, draw = settings[:, :, None]
    weights = (logits / temperature).softmax(-1)
    if truncates:
        ranked = _descending(weights)
        totals = ranked.cumsum(-1)
        last = top_k.long() - 1
        nucleus = torch.searchsorted(totals, totals.gather(1, last) * top_p)  # the first rank that reaches it
        last = torch.where(top_p < 1, torch.minimum(last, nucleus), last)
        weights = weights.masked_fill(
            weights < torch.maximum(ranked.gather(1, last), ranked[:, :1] * min_p), 0
        )
    totals = weights.cumsum(-1)
    # The first total that reaches a positive point belongs to a token whose own weight is positive.
    point = (totals[:, -1:] * draw).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.searchsorted(totals, point).clamp(max=size - 1)[:, 0]


# On the CPU, numpy's vectorized sort and argmax are many times faster than torch's.


def _argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _descending(weights: Tensor) -> Tensor:
    return (
        torch.from_numpy(-np.sort(-weights.numpy()))
        if weights.is_cpu
        else weights.sort(descending=True).values
    )
