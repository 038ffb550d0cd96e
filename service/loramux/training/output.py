"""The output folder: an adapter once training ends, and a checkpoint to resume from until then."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from loramux.errors import InvalidInput
from loramux.training.houlsby import HoulsbyModel
from loramux.uploads import ADAPTER_FILE_NAMES, replace_adapter

_CHECKPOINTS = "unfinished"
_FINGERPRINT = "fingerprint.txt"
_COMPLETE = "resume-from.txt"  # written after a checkpoint, so that a half-written one is never used


class Output:
    def __init__(self, folder: Path, run: Sequence[object], overwrite: bool) -> None:
        """`run` is everything that decides the result. Only the same run resumes."""
        self.folder = folder
        self.checkpoints = folder / _CHECKPOINTS
        self._fingerprint = hashlib.sha256(ascii(run).encode()).hexdigest()
        self.resume_from: Path | None = None

        if folder.exists() and not folder.is_dir():
            raise InvalidInput(f"--out {folder} is a file. Name a folder.")
        if (self.checkpoints / _COMPLETE).exists():
            if (self.checkpoints / _FINGERPRINT).read_text() == self._fingerprint:
                self.resume_from = self.checkpoints / (self.checkpoints / _COMPLETE).read_text()
            elif not overwrite:
                raise InvalidInput(
                    f"{folder} holds an unfinished run with other data or settings. "
                    "Repeat that command to resume it, or pass --overwrite."
                )
        elif not overwrite and any((folder / name).exists() for name in ADAPTER_FILE_NAMES):
            raise InvalidInput(
                f"{folder} already holds an adapter or a model. Name another, or pass --overwrite."
            )

    def begin(self) -> None:
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        if self.resume_from is None:
            (self.checkpoints / _COMPLETE).unlink(missing_ok=True)
            (self.checkpoints / _FINGERPRINT).write_text(self._fingerprint)

    def checkpoint_saved(self, step: int, model: Any) -> None:
        latest = self.checkpoints / f"checkpoint-{step}"
        if isinstance(model, HoulsbyModel):  # Trainer saves a PEFT adapter by itself.
            model.save_adapter(latest)
        _save_labels(model, latest)
        pending = self.checkpoints / f"{_COMPLETE}.new"
        pending.write_text(latest.name)
        pending.replace(self.checkpoints / _COMPLETE)
        for checkpoint in set(self.checkpoints.glob("checkpoint-*")) - {latest}:
            shutil.rmtree(checkpoint)

    def finish(self, model: Any) -> None:
        """What was in the folder is replaced only now."""
        final = self.checkpoints / "final"
        if isinstance(model, HoulsbyModel):
            model.save_adapter(final)
        else:
            model.save_pretrained(final, save_embedding_layers=False)
        _save_labels(model, final)
        replace_adapter(final, self.folder)
        shutil.rmtree(self.checkpoints)


def _save_labels(model: Any, folder: Path) -> None:
    houlsby = isinstance(model, HoulsbyModel)
    if model.has_classifier if houlsby else model.active_peft_config.task_type in ("SEQ_CLS", "TOKEN_CLS"):
        fields = model.config.to_dict()
        fields.pop("quantization_config", None)
        type(model.config).from_dict(fields).to_json_file(folder / transformers.CONFIG_NAME, use_diff=False)
