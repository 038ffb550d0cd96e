"""An AdapterHub folder's files, as they are on disk."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loramux.adapter_names import ADAPTERHUB_WEIGHTS, CONFIG, HEAD_CONFIG, HEAD_WEIGHTS
from loramux.adapters import files
from loramux.errors import InvalidAdapter
from loramux.model_files.reading import read_json


@dataclass(frozen=True)
class HubFolder:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    head_config: dict[str, Any] = field(default_factory=dict)  # empty without a head
    head_tensors: dict[str, Tensor] = field(default_factory=dict)

    def with_labels(self, labels: Sequence[str]) -> "HubFolder":
        if not labels:
            return self
        head_config = copy.deepcopy(self.head_config)
        settings = head_config.get("config") or head_config  # A head of transformers' own has no `config`.
        settings.pop("id2label", None)
        settings["label2id"] = {label: index for index, label in enumerate(labels)}
        return dataclasses.replace(self, head_config=head_config)

    def write(self, folder: Path) -> None:
        """The same content gives the same bytes.

        The weights are pickles, because `load_adapter` finds safetensors only if it is told to look for them.
        """
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(folder / CONFIG, self.config)
        files.write_json(folder / HEAD_CONFIG, self.head_config)
        for name, tensors in ((ADAPTERHUB_WEIGHTS[1], self.tensors), (HEAD_WEIGHTS[1], self.head_tensors)):
            if tensors:
                separate = {
                    key: tensors[key].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                    for key in sorted(tensors)
                }
                torch.save(separate, folder / name)


def is_adapterhub(config: dict[str, Any]) -> bool:
    """`config` is from adapter_config.json."""
    return "config" in config and not config.get("peft_type")


def read_folder(folder: Path) -> HubFolder:
    config, tensors = read_json(folder / CONFIG), files.read_tensors(folder, ADAPTERHUB_WEIGHTS)
    head_config = read_json(folder / HEAD_CONFIG)
    if head_config:
        return HubFolder(config, tensors, head_config, files.read_tensors(folder, HEAD_WEIGHTS))
    if orphan := next((name for name in HEAD_WEIGHTS if (folder / name).exists()), None):
        raise InvalidAdapter(f"{orphan} came without {HEAD_CONFIG}, which says what kind of head it is.")
    return HubFolder(config, tensors)
