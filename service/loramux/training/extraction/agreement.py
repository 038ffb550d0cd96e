"""How often an adapter predicts what the fine-tune does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loramux.text.tagging import Scheme
from loramux.training.extraction.batches import Batch
from loramux.training.extraction.pair import Pair

_SAME_COSINE = 0.99  # of two embeddings
_SAME_SCORE = 0.1  # standard deviations of the fine-tune's scores
_DOUBT = 0.1  # the chance that a size passes, if its agreement on all such text is only just short


@dataclass(frozen=True, slots=True)
class Tally:
    predictions: int
    disagreements: int
    tagged: int  # of a tagger's tokens, those that either model puts in an entity

    @property
    def agreement(self) -> float:
        return (self.predictions - self.disagreements) / self.predictions

    @property
    def entity_agreement(self) -> float | None:
        """Most tokens are in no entity, so this is well below `agreement`."""
        return (self.tagged - self.disagreements) / self.tagged if self.tagged else None


class Judge:
    """It records the fine-tune's predictions when it is made, and compares the network's later ones with them."""

    def __init__(self, pair: Pair, batches: Iterable[Batch]) -> None:
        self._pair = pair
        self._outside = _outside_label(pair)
        self._expected = [self._predict(batch) for batch in batches]
        everything = torch.cat(self._expected)
        self._spread = float(everything.float().std(correction=0))
        self.predictions = len(everything)

    def compare(self, batches: Iterable[Batch], give_up_after: float = math.inf) -> Tally:
        """`batches` are those that it was made with. It stops past `give_up_after` disagreements."""
        predictions = disagreements = tagged = 0
        for batch, expected in zip(batches, self._expected, strict=True):
            actual = self._predict(batch)
            predictions += len(expected)
            if self._outside is not None:
                tagged += int(((actual != self._outside) | (expected != self._outside)).sum())
            disagreements += int((~self._same(actual, expected)).sum())
            if disagreements > give_up_after:
                break
        return Tally(predictions, disagreements, tagged)

    def _predict(self, batch: Batch) -> Tensor:
        """[predictions, values]. Integers and truth values must be equal, and floats near."""
        outputs, config = self._pair.network(batch.inputs), self._pair.tuned.config
        if pooling := self._pair.pooling:
            vectors = [pooling.finish(pooling.pool(rows)) for rows in outputs.numpy()]
            return torch.from_numpy(np.stack(vectors))
        if self._pair.task == "question-answering":
            starts, ends = outputs.masked_fill(~batch.counted[..., None], -math.inf).unbind(-1)
            best_starts, places = starts.cummax(1)
            end = (best_starts + ends).argmax(1, keepdim=True)
            return torch.cat([places.gather(1, end), end], dim=1)
        if self._pair.task != "text-classification":
            return outputs.argmax(-1)[batch.counted][:, None]
        if config.problem_type == "multi_label_classification":
            return outputs > 0
        is_score = config.problem_type == "regression" or config.num_labels == 1
        return outputs if is_score else outputs.argmax(-1, keepdim=True)

    def _same(self, actual: Tensor, expected: Tensor) -> Tensor:
        if self._pair.pooling:
            return torch.cosine_similarity(actual, expected) >= _SAME_COSINE
        if expected.is_floating_point():
            return ((actual - expected).abs() <= _SAME_SCORE * self._spread).all(1)
        return (actual == expected).all(1)


def allowed_disagreements(predictions: int, agreement: float) -> int | None:
    """The most that still show the agreement with 90% confidence, by an exact binomial test.

    The search stops at the first size that passes, so without this margin half of its results would fall
    short on new text. None if there are too few predictions to show it even with no disagreement.
    """
    chance = torch.tensor(1 - agreement, dtype=torch.float64)
    counts = torch.arange(predictions + 1, dtype=torch.float64)
    at_most = torch.distributions.Binomial(predictions, chance).log_prob(counts).exp().cumsum(0)
    passing = int((at_most <= _DOUBT).sum())
    return passing - 1 if passing else None


def predictions_needed(agreement: float) -> int:
    return math.ceil(math.log(_DOUBT) / math.log(agreement))


def _outside_label(pair: Pair) -> int | None:
    """The id of a tagger's `O`."""
    if pair.task != "token-classification":
        return None
    labels = pair.tuned.config.id2label
    outside = Scheme.of(labels.values()).outside
    return next((id for id, label in labels.items() if label == outside), None)
