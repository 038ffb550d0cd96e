"""Sets examples aside to score on."""

import random
from collections import defaultdict
from collections.abc import Sequence

from loramux.datafiles.examples import Example, LabelledText

_MAX_HELD_OUT = 1000


def split(examples: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Examples to train on, and examples held out. Labels keep their proportions, and each is trained on."""
    share = min(share, _MAX_HELD_OUT / len(examples))
    groups = defaultdict(list)
    for example in random.Random(seed).sample(examples, len(examples)):
        groups[example.labels if isinstance(example, LabelledText) else ()].append(example)
    training, held_out = [], []
    for group in groups.values():
        count = min(round(share * len(group)), len(group) - 1)
        held_out += group[:count]
        training += group[count:]
    return training, held_out
