"""Writes a blend as a PEFT folder, which is then checked and stored as any upload is."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from loramux.adapters import files, keys
from loramux.adapters.blend.matrices import concatenate
from loramux.adapters.blend.saved_layers import keep_saved_layers
from loramux.adapters.blend.settings import check_classifiers, copy_settings
from loramux.adapters.blend.source import Source, load_source
from loramux.adapters.blueprint import Blueprint

_MODEL_SETTINGS = ("task_type", "auto_mapping", "base_model_name_or_path", "revision")


def write_blend(
    folders: Mapping[str, tuple[Path, float]], base: Blueprint, max_rank: int, destination: Path
) -> list[str]:
    """`folders` has each source's files and weight, by its name. Returns notices."""
    sources = [load_source(name, *folders[name], base, max_rank) for name in sorted(folders)]
    check_classifiers(sources)
    lead = max(sources, key=_wholeness)  # PEFT will load the blend on the model that this one was made on.
    prefix = base.prefix if _all_bare(sources, base) else ""

    def spell(layer: str) -> str:
        return layer.removeprefix(prefix)

    saved, saved_settings, saved_notices = keep_saved_layers(sources, spell)
    matrices, lora_settings = concatenate(sources, max_rank, spell)
    config = {name: lead.loaded.draft.config.settings.get(name) for name in _MODEL_SETTINGS}
    config |= {"peft_type": "LORA", "inference_mode": True, **lora_settings, **saved_settings}
    tensors = {keys.PEFT_PREFIX + name: tensor for name, tensor in (saved | matrices).items()}
    with tempfile.TemporaryDirectory() as settings_files:
        notices = copy_settings(sources, lead.head, Path(settings_files))
        files.write_folder(destination, config, tensors, lead.loaded.model_config, Path(settings_files))
    return saved_notices + notices


def _has_prefix(source: Source) -> bool:
    draft = source.loaded.draft
    return any(name.startswith(draft.base.prefix) for name in draft.saved_names.values())


def _wholeness(source: Source) -> tuple[bool, ...]:
    embeds = source.loaded.draft.config.settings.get("task_type") == "FEATURE_EXTRACTION"
    return source.head is not None, _has_prefix(source), not embeds


def _all_bare(sources: Sequence[Source], base: Blueprint) -> bool:
    """Whether they were all made on the backbone alone. T5 has no prefix even with its output layer."""
    layers = (layer for source in sources for layer in source.loaded.draft.saved_names)
    headless = base.encoder_decoder or all(layer.startswith(base.prefix) for layer in layers)
    return headless and not any(map(_has_prefix, sources))
