"""What the sources saved whole: heads, biases, norms and token tables. A blend keeps each as it is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from loramux.adapters.blend.source import Source, sole_owner
from loramux.adapters.token_tables import ROW_ROLES, vocabulary_projections
from loramux.errors import InvalidAdapter

Place = tuple[str, str]  # a layer, and a tensor's role in it


def keep_saved_layers(
    sources: Sequence[Source], spell: Callable[[str], str]
) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
    """The tensors, their settings for adapter_config.json, and notices."""
    changed = {source: tables for source in sources if (tables := _changed_tables(source))}
    table_owner = sole_owner("token tables, with added or retrained tokens", changed, _same_tables)
    if table_owner:
        _refuse_other_token_counts(sources, table_owner)
    saved = {source: _saved(source, source is table_owner) for source in sources}

    holders: dict[Place, dict[Source, Tensor]] = defaultdict(dict)
    for source, own in saved.items():
        _refuse_outside_classifier(sources, source, [*source.lora_layers, *(layer for layer, _ in own)])
        for place, tensor in own.items():
            holders[place][source] = tensor
    tensors = {}
    kept: dict[Source, set[str]] = defaultdict(set)
    for (layer, role), own_tensors in sorted(holders.items()):
        what = f"{'classifiers' if _in_classifier(own_tensors, layer) else 'saved layers'} ({layer}.{role})"
        owner = sole_owner(what, own_tensors, _same)
        assert owner is not None
        tensors[f"{spell(layer)}.{role}"] = own_tensors[owner]
        kept[owner].add(layer)

    copies = {source: _copies(source, own) for source, own in saved.items()}
    _refuse_adapted_copies(copies)
    biases = {str(source.loaded.draft.config.settings.get("bias")) for source in sources}
    settings = {
        "bias": next((kind for kind in ("all", "lora_only") if kind in biases), "none"),
        "modules_to_save": _modules_to_save(copies, spell),
        "trainable_token_indices": table_owner
        and table_owner.loaded.draft.config.settings.get("trainable_token_indices"),
    }
    return tensors, settings, [_notice(owner, sorted(layers)) for owner, layers in kept.items()]


def _tables(source: Source) -> set[str]:
    draft = source.loaded.draft
    with_rows = (layer for layer, role in draft.places.values() if role in ROW_ROLES)
    return {*draft.base.embeddings, *vocabulary_projections(draft), *with_rows}


def _changed_tables(source: Source) -> dict[str, Tensor]:
    """PEFT also saves tables that training never changed, and those clash with nothing."""
    tables = _tables(source)
    return {
        name: override.parameters["weight"]
        for name, override in source.loaded.draft.overrides.items()
        if name in tables and "weight" in override.parameters
    }


def _saved(source: Source, with_tables: bool) -> dict[Place, Tensor]:
    left_out = set() if with_tables else _tables(source)
    return {
        (layer, role): source.loaded.tensors[name]
        for name, (layer, role) in source.loaded.draft.places.items()
        if not role.startswith("lora_") and (role == "bias" or layer not in left_out)
    }


def _same(first: Tensor, second: Tensor) -> bool:
    return first.float().equal(second.float())


def _same_tables(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)


def _in_classifier(sources: Iterable[Source], layer: str) -> bool:
    return any(each.head and layer in each.loaded.draft.heads[each.head].layers for each in sources)


def _refuse_other_token_counts(sources: Sequence[Source], table_owner: Source) -> None:
    rows = table_owner.loaded.adapter.traits.embedding_rows
    for source in sources:
        draft = source.loaded.draft
        adapted = {*draft.base.embeddings, *vocabulary_projections(draft)}.intersection(source.lora_layers)
        if adapted and source.loaded.adapter.traits.embedding_rows != rows:
            raise InvalidAdapter(
                f"`{table_owner.name}` changes the number of tokens, and `{source.name}` adapts {min(adapted)} "
                "at the base's size."
            )


def _refuse_outside_classifier(sources: Sequence[Source], source: Source, layers: list[str]) -> None:
    classifier = next((each for each in sources if each.head), None)
    if classifier and (outside := set(layers) - classifier.loaded.draft.layers.keys()):
        raise InvalidAdapter(
            f"`{classifier.name}` is for {classifier.head}, and `{source.name}` changes {min(outside)}, which "
            "belongs to another head."
        )


def _covers(modules: Iterable[str], layer: str) -> bool:
    """As PEFT reads `modules_to_save`: by the end of the layer's name, or of a module that holds it."""
    return any(f"{module}." in f"{layer}." for module in modules)


def _copies(source: Source, saved: dict[Place, Tensor]) -> set[str]:
    """The layers that PEFT swaps for a saved copy. It loads the others in place."""
    modules = source.loaded.draft.config.names("modules_to_save")
    return {layer for layer, role in saved if role == "weight" and _covers(modules, layer)}


def _refuse_adapted_copies(copies: dict[Source, set[str]]) -> None:
    """PEFT puts no LoRA on a copy."""
    for owner, layers in copies.items():
        for other in copies:
            if both := layers.intersection(other.lora_layers) - copies[other]:
                raise InvalidAdapter(
                    f"`{owner.name}` replaces {min(both)} with a saved layer, and `{other.name}` adapts the base's."
                )


def _modules_to_save(copies: dict[Source, set[str]], spell: Callable[[str], str]) -> list[str]:
    """A source without the classifier may have been made on fewer layers, so its copies are named in full."""
    listed = {
        name for each in copies if each.head for name in each.loaded.draft.config.names("modules_to_save")
    }
    others = {spell(layer) for layers in copies.values() for layer in layers if not _covers(listed, layer)}
    return sorted(listed | others)


def _notice(owner: Source, layers: list[str]) -> str:
    more = f" and {len(layers) - 3} more" if layers[3:] else ""
    return f"What `{owner.name}` saved whole is kept as it is, without its weight: {', '.join(layers[:3])}{more}."
