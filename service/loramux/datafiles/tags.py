"""A file's tags in one form: BIO if it has prefixes, and otherwise bare (PER, NOUN)."""

from collections import Counter
from collections.abc import Sequence

from loramux.datafiles.rows import Notify
from loramux.datafiles.spelling import spellings
from loramux.text.tagging import OUTSIDE, PREFIXED, Scheme


def is_span_tag(tag: str) -> bool:
    return tag.upper() == OUTSIDE or bool(PREFIXED.fullmatch(tag))


def kinds_of(labels: Sequence[str]) -> list[str]:
    """`PER` for `B-PER` and `I-PER`, and `O` for the outside tag."""
    scheme = Scheme.of(labels)
    return sorted({OUTSIDE if label == scheme.outside else scheme.read(label)[1] for label in labels})


def uniform_tags(
    sentences: Sequence[list[str]], known: Sequence[str], notify: Notify
) -> tuple[list[list[str]], Scheme]:
    """Each sentence's tags with one spelling for each kind, and the scheme that they are now in."""
    counts = Counter(tag for tags in sentences for tag in tags)
    written = Scheme.of(known if counts.keys() <= set(known) else counts)
    has_positions = written.has_prefixes or written.has_lone_positions
    parts = {tag: written.read(tag) for tag in counts}
    kinds: Counter[str] = Counter()
    for tag, count in counts.items():
        kinds[parts[tag][1]] += count

    known_kinds = kinds_of(known)
    if not known and (written.outside or kinds.most_common(1)[0][0] == "o"):  # else it is a part of speech
        known_kinds = [OUTSIDE]
    spelled = spellings(kinds, known_kinds, notify)
    scheme = Scheme(OUTSIDE if OUTSIDE in spelled.values() else None, has_positions)
    if not has_positions:
        return [[spelled[tag] for tag in tags] for tags in sentences], scheme

    respelled = {tag: f"{position}-{spelled[kind]}" for tag, (position, kind) in parts.items()}
    return [_as_bio([respelled[tag] for tag in tags], scheme) for tags in sentences], scheme


def _as_bio(tags: list[str], scheme: Scheme) -> list[str]:
    converted = [OUTSIDE] * len(tags)
    for kind, start, end in scheme.entities(tags):
        converted[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return converted


def continuation_of(tag: str) -> str:
    """The tag of a word's later pieces."""
    return f"I-{tag[2:]}" if tag.startswith("B-") else tag
