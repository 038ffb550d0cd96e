"""y += (x Aᵀ) B, with each run of rows using its own adapter's A and B, at a cost that ignores how many."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter, LowRankWeights
from loramux.engine.kernels import Kernels, Struct
from loramux.engine.layers.backend import Backend

TILE_ROWS = 32


class Run(NamedTuple):
    """Neighbouring units of a batch that share an adapter.

    A unit is a token of a packed batch, or a sequence of a padded one. A layer's input always splits evenly
    among the units.
    """

    start: int
    stop: int
    adapter: Adapter | None


class LowRankBatch(Protocol):
    ranks: list[int]  # for each linear layer, the largest rank in the batch

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        """x is [..., inputs]; y is [..., outputs], contiguous, and is changed in place."""


class LowRankPlanner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._joined: tuple[list[LowRankWeights], Tensor] | None = None

    def plan(self, runs: Sequence[Run]) -> LowRankBatch | None:
        used = {id(run.adapter): run.adapter.low_rank for run in runs if run.adapter and run.adapter.low_rank}
        if not used:
            return None
        order = {key: index for index, key in enumerate(sorted(used))}
        weights = [used[key] for key in order]
        owners = np.repeat([order.get(id(run.adapter), -1) for run in runs], [r.stop - r.start for r in runs])
        if self._backend.kernels:
            return KernelLowRank(weights, owners, self._backend.kernels)
        return TiledLowRank(weights, self._join(weights), owners, self._backend)

    def release(self) -> None:
        self._joined = None

    def _join(self, weights: list[LowRankWeights]) -> Tensor:
        """The buffers end to end. Decoding keeps its adapters for many steps, so the copy is kept too."""
        if self._joined is None or self._joined[0] != weights:
            self._joined = None
            slack = weights[0].buffer.new_zeros(
                max(one.widest for one in weights) * max(one.rank for one in weights)
            )
            self._joined = (weights, torch.cat([*(one.buffer for one in weights), slack]))
        return self._joined[1]


class KernelLowRank:
    """On kernels/low_rank.h, which reads each adapter's weights where they lie."""

    def __init__(self, weights: list[LowRankWeights], owners: np.ndarray, kernels: Kernels) -> None:
        layouts = np.stack([one.layout for one in weights])
        ranks = layouts[:, :, 1].max(0)
        self.ranks = ranks.tolist()
        self._weights, self._add, self._units = weights, kernels.add_low_rank, len(owners)
        addresses = torch.tensor([one.buffer.data_ptr() for one in weights])
        self.struct = Struct(
            len(owners),
            len(self.ranks),
            torch.from_numpy(owners),
            addresses,
            *map(torch.from_numpy, (layouts, ranks)),
        )

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        x = x.contiguous()
        inputs = x.shape[-1]
        rows = x.numel() // inputs
        if rows % self._units or not y.is_contiguous():
            raise ValueError(f"{rows} rows do not split among {self._units} units, or are not contiguous.")
        self._add(self.struct.address, layer, x.data_ptr(), y.data_ptr(), rows, inputs, y.shape[-1])


class _Tiles(NamedTuple):
    rows: Tensor  # [tiles * height]; a short tile repeats its last row
    starts: Tensor  # [layers, tiles]: where each tile's A starts in the joined buffer
    ranks: Tensor  # [layers, tiles]
    unused_from: Tensor  # [tiles, height, largest rank]: a rank's number, or a huge one on repeated rows


class TiledLowRank:
    """In torch operations. Rows are cut into tiles of one adapter each, and all tiles go through two `bmm`s.

    Each tile reads the batch's largest rank from the joined buffer. What lies past its own rank belongs to
    something else, and is masked out between the two products.
    """

    def __init__(
        self, weights: list[LowRankWeights], joined: Tensor, owners: np.ndarray, backend: Backend
    ) -> None:
        self._layouts = np.stack([one.layout for one in weights])
        self._layouts[1:, :, 0] += np.cumsum([len(one.buffer) for one in weights[:-1]], dtype=np.int64)[
            :, None
        ]
        self.ranks = self._layouts[:, :, 1].max(0).tolist()
        self._joined, self._owners, self._backend = joined, owners, backend
        self._tiles: dict[int, list[_Tiles]] = {}  # by the number of rows

    def add(self, layer: int, x: Tensor, y: Tensor) -> None:
        inputs, outputs, rank = x.shape[-1], y.shape[-1], self.ranks[layer]
        x, y = x.reshape(-1, inputs), y.view(-1, outputs)
        if len(x) not in self._tiles:
            self._tiles[len(x)] = self._cut(np.repeat(self._owners, len(x) // len(self._owners)))
        for tiles in self._tiles[len(x)]:
            starts, ranks = tiles.starts[layer], tiles.ranks[layer]
            down = self._joined.unfold(0, rank * inputs, 1)[starts].view(-1, rank, inputs)
            up = self._joined.unfold(0, rank * outputs, 1)[starts + ranks * inputs].view(-1, rank, outputs)
            hidden = torch.bmm(x.index_select(0, tiles.rows).view(len(starts), -1, inputs), down.mT)
            hidden.masked_fill_(tiles.unused_from[:, :, :rank] >= ranks[:, None, None], 0)
            y.index_add_(0, tiles.rows, torch.bmm(hidden, up).view(-1, outputs))

    def _cut(self, owners: np.ndarray) -> list[_Tiles]:
        """Single rows, as in decoding, get tiles of their own height, so that they are not padded."""
        edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
        runs = [(start, stop) for start, stop in pairwise(edges) if owners[start] >= 0]
        groups = []
        for height in (1, TILE_ROWS):
            chosen = [(start, stop) for start, stop in runs if (stop - start == 1) == (height == 1)]
            bounds = np.array(
                [(first, stop) for start, stop in chosen for first in range(start, stop, height)]
            )
            if len(bounds):
                rows, stops = bounds[:, :1] + np.arange(height), bounds[:, 1:]
                layouts = self._layouts[owners[bounds[:, 0]]]
                unused_from = np.where((rows < stops)[:, :, None], np.arange(max(self.ranks)), 1 << 40)
                parts = (
                    np.minimum(rows, stops - 1).ravel(),
                    layouts[:, :, 0].T,
                    layouts[:, :, 1].T,
                    unused_from,
                )
                groups.append(_Tiles(*map(self._backend.integers, parts)))
        return groups
