"""An adapter as one flat buffer, which kernels read where it lies.

The buffer starts with the adapter table: for each linear layer and norm of the base, a row of int32 with the columns
below. So a kernel needs only the buffer's address, and any number of adapters can share a step. A layer M becomes

    y = out_scale * (M(in_scale * x) + x downᵀ up) + shift

and with `weight`, M has that weight and no bias. Scales and shifts are float32, and the rest is in the compute type.
"""

import enum
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter, LayerOverride, Traits, is_finite
from loramux.adapters.bottleneck import Bottleneck, Site, Wiring
from loramux.adapters.dense import Dense
from loramux.errors import InvalidAdapter

ALIGNMENT = 64  # bytes. Offsets count in these, and are 0 for a term that is absent.
_FLOAT32_TERMS = ("in_scale", "out_scale", "shift")


class Column(enum.IntEnum):
    """kernels/cpu/adapters.h has them in this order."""

    RANK = 0
    DOWN = 1  # the offset of [rank, inputs]
    UP = 2  # of [rank, outputs]
    IN_SCALE = 3  # of [inputs]
    OUT_SCALE = 4  # of [outputs]
    SHIFT = 5  # of [outputs]
    OUTPUTS = 6  # how many rows `weight` has: a classifier's or a grown vocabulary's differ from the base's
    WEIGHT = 7  # the offset of [outputs, inputs], or of a norm's [outputs]


class Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False)
class AdapterSpec:
    """Everything about an adapter but its weights. Requests are planned and scheduled by it."""

    traits: Traits
    nbytes: int
    dtype: torch.dtype
    table: np.ndarray  # [layers, columns], as at the start of the buffer
    # Sets of the table's layers, with a bit for each, so that a step's are quick to join:
    changed: int
    scaled_inputs: int
    replaced: int
    # What the table does not hold:
    hooked: dict[str, dict[str, Place]]  # by layer, then by term or parameter
    prompt: Place | None
    prefix: Place | None
    bottlenecks: list[tuple[Site, Wiring, dict[str, Place]]]
    head_layers: list[tuple[str | None, dict[str, Place]]]  # each one's activation and weights
    # When its last two loads began and ended, for traces. A request may wait for the host's and the device's.
    loads: tuple[tuple[float, float], ...] = ()


@dataclass(eq=False)
class FlatAdapter:
    spec: AdapterSpec
    buffer: Tensor  # [nbytes] of uint8
    address: int = field(init=False)
    _overrides: dict[int, LayerOverride] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.address = self.buffer.data_ptr()

    def read(self, place: Place) -> Tensor:
        start = place.offset * ALIGNMENT
        size = math.prod(place.shape) * place.dtype.itemsize
        return self.buffer[start : start + size].view(place.dtype).view(place.shape)

    def table_override(self, layer: int, inputs: int, outputs: int) -> LayerOverride:
        """A row of the table, as views of the buffer. A norm has no inputs, and a weight of one dimension."""
        if layer not in self._overrides:
            entry = self.spec.table[layer].tolist()
            rank, outputs = entry[Column.RANK], entry[Column.OUTPUTS] or outputs
            shapes: dict[str, tuple[int, ...]] = {
                "down": (rank, inputs),
                "up": (rank, outputs),
                "in_scale": (inputs,),
                "out_scale": (outputs,),
            }
            shapes |= {"shift": (outputs,), "weight": (outputs, inputs) if inputs else (outputs,)}
            self._overrides[layer] = self._as_override(
                {
                    role: Place(offset, shape, _stored_type(role, self.spec.dtype))
                    for role, shape in shapes.items()
                    if (offset := entry[Column[role.upper()]])
                }
            )
        return self._overrides[layer]

    def hooked_override(self, layer: str) -> LayerOverride:
        return self._as_override(self.spec.hooked[layer])

    @functools.cached_property
    def bottlenecks(self) -> list[Bottleneck]:
        return [
            Bottleneck(site, wiring, self._views(places)) for site, wiring, places in self.spec.bottlenecks
        ]

    @functools.cached_property
    def head_layers(self) -> list[Dense]:
        return [Dense(activation, self._views(places)) for activation, places in self.spec.head_layers]

    def _views(self, places: dict[str, Place]) -> dict[str, Tensor]:
        return {role: self.read(place) for role, place in places.items()}

    def _as_override(self, places: dict[str, Place]) -> LayerOverride:
        tensors = self._views(places)
        terms = {role: tensors.pop(role) for role in ("down", "up", *_FLOAT32_TERMS) if role in tensors}
        return LayerOverride(**terms, parameters=tensors)


class Run(NamedTuple):
    """Neighbouring units of a batch that share an adapter.

    A unit is a token of a packed batch, or a sequence of a padded one. A layer's input always splits evenly
    among the units.
    """

    start: int
    stop: int
    adapter: FlatAdapter | None


def runs_of(adapters: list[FlatAdapter | None], edges: list[int]) -> list[Run]:
    """Adapter n has the units from `edges[n]` to `edges[n + 1]`."""
    firsts = [n for n, adapter in enumerate(adapters) if not n or adapter is not adapters[n - 1]]
    return [
        Run(edges[first], edges[following], adapters[first])
        for first, following in zip(firsts, [*firsts[1:], len(adapters)], strict=True)
    ]


def addresses_of(runs: list[Run]) -> np.ndarray:
    """[units]: where each one's adapter lies, or 0."""
    addresses = np.array([run.adapter.address if run.adapter else 0 for run in runs], dtype=np.int64)
    return addresses.repeat([run.stop - run.start for run in runs])


def flatten(adapter: Adapter, layers: Mapping[str, int], dtype: torch.dtype, pinned: bool) -> FlatAdapter:
    """In host memory. `layers` has the table's row for each layer that has one."""
    table = np.zeros((len(layers), len(Column)), dtype=np.int32)
    places: dict[Tensor, Place] = {}  # Tied tensors are stored once.
    end = _units(table.nbytes)

    def place(role: str, tensor: Tensor) -> Place:
        nonlocal end
        if tensor not in places:
            places[tensor] = Place(end, tuple(tensor.shape), _stored_type(role, dtype))
            end += _units(tensor.numel() * places[tensor].dtype.itemsize)
        return places[tensor]

    def place_each(tensors: dict[str, Tensor]) -> dict[str, Place]:
        return {role: place(role, tensor) for role, tensor in tensors.items()}

    hooked = {}
    for name, override in adapter.overrides.items():
        terms = override.terms() | override.parameters
        if name not in layers:
            hooked[name] = place_each(terms)
            continue
        entry = table[layers[name]]
        for role, tensor in terms.items():
            role = "shift" if role == "bias" else role
            entry[Column[role.upper()]] = place(role, tensor).offset
        entry[Column.RANK], entry[Column.OUTPUTS] = (len(terms.get(role, ())) for role in ("down", "weight"))
    prompt, prefix = (None if one is None else place("", one) for one in (adapter.prompt, adapter.prefix))
    bottlenecks = [(one.site, one.wiring, place_each(one.weights)) for one in adapter.bottlenecks]
    head_layers = [(one.activation, place_each(one.weights)) for one in adapter.head_layers]

    spec = AdapterSpec(
        adapter.traits, end * ALIGNMENT, dtype, table, _bits(table.max(1)), _bits(table[:, Column.IN_SCALE]),
        _bits(table[:, Column.WEIGHT]), hooked, prompt, prefix, bottlenecks, head_layers,
    )  # fmt: skip
    flat = FlatAdapter(spec, torch.empty(spec.nbytes, dtype=torch.uint8, pin_memory=pinned))
    flat.read(Place(0, table.shape, torch.int32)).copy_(torch.from_numpy(table))
    for tensor, where in places.items():
        stored = flat.read(where).copy_(tensor)
        if where.dtype != tensor.dtype and not is_finite(stored):
            raise InvalidAdapter(
                f"The adapter's weights are too large for {str(dtype).removeprefix('torch.')}, in which this base "
                "computes. Check `lora_alpha`, or serve the base with another `dtype`."
            )
    return flat


def _stored_type(role: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if role in _FLOAT32_TERMS else dtype


def _units(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT)


def _bits(flags: np.ndarray) -> int:
    return sum(1 << layer for layer in np.flatnonzero(flags).tolist())
