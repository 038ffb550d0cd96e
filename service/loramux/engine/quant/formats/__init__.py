"""A reader for each format of pre-quantized checkpoint. What one cannot read, it refuses by name."""

import importlib
import json
from collections.abc import Collection
from typing import Any, Protocol

from torch import Tensor

from loramux.engine.quant.grouped import GroupedWeight
from loramux.errors import StartupError

METHODS = ("compressed-tensors", "gptq", "awq")  # as `quant_method` names them


class Reader(Protocol):
    """`tensors` are one layer's, by the last part of their names."""

    marker: str  # A layer that has this tensor is quantized.
    names: Collection[str]  # every tensor that such a layer may have, but for its bias

    def shape(self, tensors: dict[str, Tensor]) -> tuple[int, int]:
        """Outputs and inputs."""

    def read(self, layer: str, tensors: dict[str, Tensor]) -> GroupedWeight: ...


def reader_for(settings: dict[str, Any]) -> Reader:
    """`settings` is the checkpoint's `quantization_config`. A format's library is imported only if it is needed."""
    module = importlib.import_module(f"{__name__}.{settings['quant_method'].replace('-', '_')}")
    return module.Reader(settings)


def require(name: str, value: Any, *served: Any) -> None:
    """A setting must be absent, empty or one of `served`."""
    if value and (value.lower() if isinstance(value, str) else value) not in served:
        shown = "" if isinstance(value, dict | list) else f": {json.dumps(value)}"
        instead = f" (only {', '.join(map(str, served))})" if served else ""
        raise StartupError(f"`{name}{shown}` in its `quantization_config` is not served{instead}")
