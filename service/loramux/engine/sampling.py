"""Logits to the next tokens, for a batch whose sequences each have their own settings."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from loramux.tasks.work import IMPOSSIBLE, Line

_MIN_TEMPERATURE = 1e-5  # Below this, sampling is greedy, and dividing by it would overflow.


def sample(logits: Tensor, lines: Sequence[Line]) -> Tensor:
    """[n, vocabulary] to [n, columns] as `Choice.from_row` reads them. Nothing here waits for the device."""
    logits = logits.float()
    logprobs = logits.log_softmax(-1)
    for row, line in enumerate(lines):
        _adjust(logits[row], line)
    chosen = _argmax(logits)
    if rows := [row for row, line in enumerate(lines) if line.parameters.temperature >= _MIN_TEMPERATURE]:
        index = _tensor(rows, logits)
        chosen[index] = _draw(logits[index], [lines[row] for row in rows])
    columns = [chosen[:, None], logprobs.gather(1, chosen[:, None])]
    if alternatives := max(line.parameters.top_logprobs for line in lines):
        columns += logprobs.topk(alternatives)
    return torch.cat(columns, dim=1)


def rank(logits: Tensor, lines: Sequence[Line], count: int) -> Tensor:
    """For beams. Each row is the `count` best tokens' scores, then their ids, then their log-probabilities."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    scores = logprobs.clone()
    for row, line in enumerate(lines):
        _adjust(scores[row], line)
    best, ids = scores.topk(min(count, scores.shape[1]))
    return torch.cat([best.clamp(min=IMPOSSIBLE), ids, logprobs.gather(1, ids)], dim=1)


def _adjust(logits: Tensor, line: Line) -> None:
    parameters = line.parameters
    if parameters.repetition_penalty != 1:
        index, penalty = _tensor(list({*line.lead, *line.ids}), logits), parameters.repetition_penalty
        logits[index] = torch.where(logits[index] < 0, logits[index] * penalty, logits[index] / penalty)
    changes = dict(parameters.logit_bias)
    if parameters.presence_penalty or parameters.frequency_penalty:
        for id, count in Counter(line.ids).items():
            changes[id] = (
                changes.get(id, 0) - parameters.presence_penalty - count * parameters.frequency_penalty
            )
    if changes:
        logits.index_add_(0, _tensor(list(changes), logits), _tensor(list(changes.values()), logits).float())
    if line.allowed is not None:
        logits.masked_fill_(torch.from_numpy(~line.allowed).to(logits.device), -torch.inf)
    if line.banned:
        logits.index_fill_(0, _tensor(line.banned, logits), -torch.inf)
    if line.forced is not None:
        logits.fill_(-torch.inf)[line.forced].zero_()


def _draw(logits: Tensor, lines: Sequence[Line]) -> Tensor:
    """Each sequence brings its own uniform draw, which picks a token from the cumulative probabilities."""
    size = logits.shape[1]
    settings = [
        (
            line.parameters.temperature,
            line.parameters.top_p,
            min(line.parameters.top_k or size, size),
            line.draw,
        )
        for line in lines
    ]
    temperature, top_p, top_k, draw = _tensor(settings, logits).float().T[:, :, None]
    weights = (logits / temperature).softmax(-1)
    if any(p < 1 or k < size for _, p, k, _ in settings):
        ranked = _descending(weights)
        totals = ranked.cumsum(-1)
        last = top_k.long() - 1
        nucleus = torch.searchsorted(totals, totals.gather(1, last) * top_p)  # the first rank that reaches it
        last = torch.where(top_p < 1, torch.minimum(last, nucleus), last)
        weights = weights.masked_fill(weights < ranked.gather(1, last), 0)
    totals = weights.cumsum(-1)
    # The first total that reaches a positive point belongs to a token whose own weight is positive.
    point = (totals[:, -1:] * draw).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.searchsorted(totals, point).clamp(max=size - 1)[:, 0]


def _tensor(values: Sequence[object], like: Tensor) -> Tensor:
    return torch.tensor(values).to(like.device, non_blocking=True)


# On the CPU, numpy's vectorized sort and argmax are many times faster than torch's.


def _argmax(logits: Tensor) -> Tensor:
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _descending(weights: Tensor) -> Tensor:
    return (
        torch.from_numpy(-np.sort(-weights.numpy()))
        if weights.is_cpu
        else weights.sort(descending=True).values
    )
