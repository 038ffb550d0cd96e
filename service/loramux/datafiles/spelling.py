"""Labels that are one label typed in several ways: `card arrival`, `Card_Arrival`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from loramux.datafiles.rows import Notify
from loramux.errors import InvalidInput

# A hyphen counts only between letters, so that `-1` and `A-` keep their signs.
_SEPARATOR = re.compile(r"[\s_]+|(?<=[^\W\d_])-(?=[^\W\d_])")
_CHANGES_SHOWN = 8


def spellings(counts: Counter[str], known: Sequence[str], notify: Notify) -> dict[str, str]:
    """For each of a file's labels, its spelling in `known`, or else its commonest in the file."""
    alike = defaultdict(list)
    for label in dict.fromkeys(known):
        alike[_folded(label)].append(label)
    chosen = {}
    for label, _ in counts.most_common():
        candidates = alike.setdefault(_folded(label), [label])
        if len(candidates) > 1 and label not in candidates:
            raise InvalidInput(
                f"The file's label {label!r} could be {' or '.join(map(repr, candidates))}, "
                "which the model tells apart. Spell it as one of those."
            )
        chosen[label] = label if label in candidates else candidates[0]
    if changes := [f"{label!r} as {spelled!r}" for label, spelled in chosen.items() if label != spelled]:
        rest = len(changes) - _CHANGES_SHOWN
        notify(f"Reading {', '.join(changes[:_CHANGES_SHOWN])}{f' and {rest} more' if rest > 0 else ''}.")
    return chosen


def _folded(label: str) -> str:
    return _SEPARATOR.sub(" ", unicodedata.normalize("NFC", label).strip().casefold())
