"""One adapter merged into its base, as a team would ship its one hot model, and the files made from it."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from loadtests.adapters import AdapterFamily, Writers
from loadtests.peft_models import load_base, load_tokenizer

MERGED_ADAPTER = 0  # its index, in every family


def merge(family: AdapterFamily, head: str, labels: tuple[str, ...] = ()) -> Any:
    base = load_base.__wrapped__(family.model, head, torch.float32, labels)  # not the shared one: it changes
    return PeftModel.from_pretrained(base, family.folder(MERGED_ADAPTER)).merge_and_unload().eval()


def save_merged(family: Writers, folder: Path) -> Path:
    merge(family, family.head).save_pretrained(folder)
    load_tokenizer(family.model).save_pretrained(folder)
    return folder


def converted(folder: Path, convert: Callable[[Path, Path], None]) -> Path:
    """Keeps what `convert` writes to its first folder, so it runs once. Its second is for scratch files."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / "draft"
            draft.mkdir()
            convert(draft, Path(scratch))
            shutil.move(draft, folder)
    return folder
