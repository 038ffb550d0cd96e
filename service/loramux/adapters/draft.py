"""An adapter while it is being read. Readers remove the tensors that they use, and any left over are refused."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from loramux.adapters import keys
from loramux.adapters.adapter import LayerOverride
from loramux.adapters.blueprint import Blueprint, HeadPlan, Layer
from loramux.adapters.config import AdapterConfig
from loramux.errors import InvalidAdapter

NO_LAYER = ""
_VISION = "vision"  # the place of tensors that are stored and never run


class Draft:
    def __init__(
        self,
        base: Blueprint,
        heads: Mapping[str, HeadPlan],
        config: AdapterConfig,
        tensors: dict[str, Tensor],
        max_rank: int,
    ) -> None:
        self.base, self.heads, self.config, self.max_rank = base, heads, config, max_rank
        self.layers = dict(base.backbone)
        self.overrides: dict[str, LayerOverride] = defaultdict(LayerOverride)
        self.prompt: Tensor | None = None
        self.prefix: Tensor | None = None
        self.notices: list[str] = []
        self.saved_names: dict[str, str] = {}  # each layer as the file names it, which patterns match

        aliases: dict[str, str] = {}
        for head in heads.values():
            self.layers |= head.layers
            aliases |= head.aliases
        self.places: dict[str, tuple[str, str]] = {}  # each tensor's layer and role
        self._unused: dict[tuple[str, str], tuple[str, Tensor]] = {}
        # A tensor's own name beats an alias.
        for name in sorted(tensors, key=lambda name: name not in aliases):
            own_name = keys.in_text_model(name) if base.inner_text_model else name
            if own_name is None:
                self.places[name] = _VISION, name
                continue
            layer, role = keys.split(aliases.get(name, own_name), self.layers, base.prefix) or (
                NO_LAYER,
                name,
            )
            if (layer, role) in self._unused and self._unused[layer, role][0] not in aliases:
                raise InvalidAdapter(
                    f"Tensors {name} and {self._unused[layer, role][0]} are for the same place."
                )
            self.places[name] = layer, role
            self._unused[layer, role] = name, tensors[name]
            self.saved_names[layer] = aliases.get(name, name).removesuffix(f".{role}")
        if unread := sum(layer == _VISION for layer, _ in self.places.values()):
            self.notices.append(
                f"{unread} tensors are for images, which are not served. They change no text."
            )

    @property
    def remaining(self) -> int:
        return len(self._unused)

    def having(self, *roles: str) -> list[str]:
        """The layers that still have a tensor in any of these roles."""
        return list(
            dict.fromkeys(layer for layer, role in self._unused if role in roles and layer != NO_LAYER)
        )

    def has(self, layer: str, role: str) -> bool:
        return (layer, role) in self._unused

    def shape(self, layer: str, role: str) -> tuple[int, ...]:
        return tuple(self._unused[layer, role][1].shape)

    def take(self, layer: str, role: str, *shape: int | None, may_be_empty: bool = False) -> Tensor:
        """As float32. None in `shape` allows any size."""
        if not self.has(layer, role):
            raise InvalidAdapter(f"Tensor {'.'.join(filter(None, (layer, role)))} is missing from the file.")
        name, tensor = self._unused.pop((layer, role))
        if tensor.numel() == 0 and not may_be_empty:
            raise InvalidAdapter(
                f"Tensor {name} is empty, as happens when a model sharded by DeepSpeed or FSDP is saved "
                "without gathering its weights. Save it again."
            )
        if tensor.ndim != len(shape) or any(
            size not in (None, got) for size, got in zip(shape, tensor.shape, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise InvalidAdapter(
                f"Tensor {name} has shape {list(tensor.shape)}, but {self.base.name} needs [{expected}]. "
                "Was the adapter trained on another base?"
            )
        return tensor.float()

    def linear(self, layer: str, embedding_too: bool = False) -> Layer:
        found = self.layers[layer]
        if found.kind != "linear" and not (embedding_too and found.kind == "embedding"):
            raise InvalidAdapter(f"The file adapts {layer} as a linear layer, which it is not.")
        return found

    def parameter(self, layer: str, name: str) -> Tensor:
        """As the adapter saved it, or else as the base has it."""
        saved = self.overrides[layer].parameters if layer in self.overrides else {}
        return saved[name] if name in saved else self.layers[layer].read(name)

    def sizes(self, layer: str) -> tuple[int, int]:
        """Inputs and outputs. A saved classifier or token table may differ in size from the base's."""
        found = self.layers[layer]
        saved = self.overrides[layer].parameters.get("weight") if layer in self.overrides else None
        rows, columns = found.shapes["weight"] if saved is None else saved.shape
        return (rows, columns) if found.kind == "embedding" else (columns, rows)

    def check_rank(self, layer: str, rank: int) -> None:
        if rank > self.max_rank:
            raise InvalidAdapter(f"{layer} has rank {rank}, and this server's limit is {self.max_rank}.")

    def refuse_unused(self) -> None:
        if names := [name for name, _ in self._unused.values()]:
            listed = ", ".join(name[:200] for name in names[:5]) + (
                f" and {len(names) - 5} more" if names[5:] else ""
            )
            raise InvalidAdapter(
                f"These tensors fit no layer of {self.base.name} for this method and task: {listed}. "
                "Was the adapter trained on another base?"
            )
