"""Refuses an upload that was trained on another checkpoint, whose shapes fit and whose answers would be wrong.

The name is the tenant's text, so it is never sent to the Hub and never used as a path.
"""

from pathlib import Path

from loramux.adapter_names import CONFIG
from loramux.adapters import base_names
from loramux.errors import InvalidAdapter
from loramux.jobs import BaseInfo
from loramux.model_files.reading import read_json


def refuse_other_base(adapter: Path, base: BaseInfo) -> None:
    """`adapter` is a folder that an engine has checked."""
    settings = read_json(adapter / CONFIG)
    named = settings.get("base_model_name_or_path") or settings.get("model_name")  # PEFT's, or AdapterHub's
    trained_on = base_names.hub_id(named) if isinstance(named, str) else None
    if trained_on and _differs(trained_on, base.model) and not _cached_with(trained_on, base.fingerprint):
        raise InvalidAdapter(
            f"The adapter was trained on {trained_on[:200]}, and this base is {base.model}. On other weights its "
            "answers would be wrong. Upload it to the base that it was trained on or, if you know that it suits "
            "this one, with `allow_other_base` (`--allow-other-base`)."
        )


def _differs(trained_on: str, model: str) -> bool:
    folder = Path(model).expanduser()
    served = base_names.snapshot_id(model) if folder.is_dir() else model
    if served is None:
        return base_names.other_variant(trained_on, folder.absolute().name)
    return not base_names.same_model(trained_on, served)


def _cached_with(model: str, fingerprint: str) -> bool:
    """Whether this machine's Hub cache holds that model with these weights, as it may a fork under a new name."""
    # Gateways import this module too, and have no need of the Hub's client.
    import huggingface_hub

    from loramux.engine.models.checkpoint import Checkpoint

    try:
        return any(
            Checkpoint(revision.snapshot_path, revision.commit_hash).fingerprint() == fingerprint
            for repository in huggingface_hub.scan_cache_dir().repos
            if base_names.same_model(repository.repo_id, model)
            for revision in repository.revisions
        )
    except (OSError, huggingface_hub.errors.CacheNotFound):
        return False
