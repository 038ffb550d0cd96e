"""Keeps a base on the Hub commit that it first had."""

import contextlib
import re
from pathlib import Path

from loramux.config import Config
from loramux.engine.models.checkpoint import locate
from loramux.store.catalog import open_catalog


def pinned_revision(config: Config, name: str) -> str | None:
    """The commit that this base means, looked up on the Hub only the first time. None for a folder."""
    base = config.bases[name]
    if Path(base.model).expanduser().is_dir():
        return None
    if base.revision and re.fullmatch("[0-9a-f]{40}", base.revision):
        return base.revision
    with contextlib.closing(open_catalog(config)) as catalog:
        commit = catalog.pinned_commit(name, base.model, base.revision)
        if commit is None and (found := locate(base.model, base.revision).commit):
            commit = catalog.pin(name, base.model, base.revision, found)
    return commit
