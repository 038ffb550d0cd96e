"""The sources' labels, tokenizers, generation defaults and pooling. A blend has each from whichever source does."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from loramux.adapter_names import EMBEDDING_FILES, TOKENIZER_FILES
from loramux.adapters import files
from loramux.adapters.blend.source import Source, sole_owner
from loramux.model_files import generation
from loramux.model_files.pooling import GENERAL, MODULES
from loramux.model_files.reading import read_json


def check_classifiers(sources: Sequence[Source]) -> None:
    """Their tensors are compared with the other saved layers."""
    traits = {source: source.loaded.adapter.traits for source in sources if source.head}
    sole_owner("kinds of classifier", {source: own.head for source, own in traits.items()})
    sole_owner("labels for their classifiers", {source: own.labels for source, own in traits.items()})
    sole_owner(
        "settings for their classifiers",
        {source: (own.problem_type, own.pad_id, own.reads_segments) for source, own in traits.items()},
    )


def copy_settings(sources: Sequence[Source], head: str | None, destination: Path) -> list[str]:
    """Returns notices. A classifier neither writes nor embeds, so it takes only a tokenizer from other sources."""
    alike = [source for source in sources if source.head == head]
    kinds: list[tuple[str, Sequence[str], dict[Source, object]]] = [
        ("tokenizers or chat templates", TOKENIZER_FILES, {each: _tokenizer(each) for each in sources}),
        (
            "generation settings",
            [generation.FILE],
            {each: each.loaded.adapter.traits.generation for each in alike},
        ),
        ("sentence-transformers files", EMBEDDING_FILES, {each: _embedding_files(each) for each in alike}),
    ]
    notices = []
    for what, names, parts in kinds:
        owners = {source: part for source, part in parts.items() if part}
        if owner := sole_owner(what, owners):
            files.copy_present(owner.folder, destination, names)
            if len(owners) < len(parts):
                notices.append(
                    f"Not all of the sources have {what} of their own. The blend has `{owner.name}`'s."
                )
    return notices


def _tokenizer(source: Source) -> object:
    """What the files load as, however they were saved. None if that is the base's tokenizer."""
    base = source.loaded.draft.base
    rows = source.loaded.adapter.traits.embedding_rows or base.backbone[base.embeddings[0]].inputs
    own = base.tokenizers.read(source.folder, rows, None)
    if own is None:
        return None
    rest = dataclasses.replace(own, tokenizer=base.vocabulary.tokenizer)  # Tokenizers compare by identity.
    return own.tokenizer.to_str(), own.tokenizer.encode_special_tokens, rest


def _embedding_files(source: Source) -> object:
    if not any((source.folder / name).exists() for name in (MODULES, GENERAL)):
        return None
    general = read_json(source.folder / GENERAL) | {"__version__": None}
    return general, files.digest(source.folder, (name for name in EMBEDDING_FILES if name != GENERAL))
