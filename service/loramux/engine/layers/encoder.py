"""A BERT-like encoder's layers in one call, on kernels/encoder.h.

The model's own layers remain the twin that tests hold this against, and they run every step that this cannot.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.engine.kernels import Kernels, Struct
from loramux.engine.layers.int8 import KernelInt8
from loramux.engine.layers.low_rank import KernelLowRank, LowRankBatch

# Every group reads all the weights. With fewer rows than this, that takes longer than its arithmetic.
_MIN_GROUP_ROWS = 40


class _Names(NamedTuple):
    """Where a family keeps its parts. Each getter takes a layer, and answers in the kernel's order."""

    layers: str
    activation: str  # in the config
    norms: attrgetter
    projections: attrgetter


_BERT = _Names(
    "encoder.layer",
    "hidden_act",
    attrgetter("attention.output.LayerNorm", "output.LayerNorm"),
    attrgetter(
        "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
        "intermediate.dense", "output.dense",
    ),
)  # fmt: skip
_DISTILBERT = _Names(
    "transformer.layer",
    "activation",
    attrgetter("sa_layer_norm", "output_layer_norm"),
    attrgetter(
        "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2"
    ),
)
_FAMILIES = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "distilbert": _DISTILBERT}


class FusedEncoder:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        names = _FAMILIES[model.config.model_type]
        layers = model.get_submodule(names.layers)
        fields: list[Any] = []
        for layer in layers:
            for norm in names.norms(layer):
                fields += norm.weight, norm.bias
            for projection in names.projections(layer):
                fields += projection.matrix.struct.address, projection.index
        self._layers, self._depth, self._epsilon = Struct(*fields), len(layers), norm.eps
        self._heads, self._run = model.config.num_attention_heads, kernels.run_encoder

    @staticmethod
    def fits(model: Any) -> bool:
        config = model.config
        names = _FAMILIES.get(config.model_type)
        return (
            names is not None
            and not getattr(config, "is_decoder", False)
            and getattr(config, names.activation) == "gelu"
            and config.hidden_size % config.num_attention_heads == 0
            and all(
                isinstance(projection.matrix, KernelInt8)
                for layer in model.get_submodule(names.layers)
                for projection in names.projections(layer)
            )
        )

    def __call__(
        self,
        x: Tensor,
        lengths: Sequence[int],
        wanted: Sequence[Sequence[int]],
        low_rank: LowRankBatch | None,
    ) -> Tensor:
        """x is [tokens, hidden], and is overwritten. Of each sequence's output, rows not `wanted` are NaN."""
        assert low_rank is None or isinstance(low_rank, KernelLowRank)
        assert x.is_contiguous() and x.dtype is torch.float32
        edges, wanted_edges = np.cumsum([0, *lengths]), np.cumsum([0, *map(len, wanted)])
        # Indexing a range refuses a row outside its own sequence, which the kernel would read.
        spans = map(range, edges[:-1], edges[1:])
        rows = torch.tensor(
            [span[n] for span, own in zip(spans, wanted, strict=True) for n in own], dtype=torch.long
        )
        groups = split_into_groups(edges, torch.get_num_threads())
        out = x.new_empty((len(rows), x.shape[1]))
        step = Struct(
            self._heads, len(groups) - 1, torch.from_numpy(groups), torch.from_numpy(edges), rows,
            torch.from_numpy(wanted_edges), low_rank.struct.address if low_rank else 0, x, out,
        )  # fmt: skip
        if self._run(self._layers.address, self._depth, step.address, self._epsilon):
            raise MemoryError
        return x.fill_(torch.nan).index_copy_(0, rows, out)


def split_into_groups(edges: np.ndarray, threads: int) -> np.ndarray:
    """`edges` are where sequences start and end, in rows. Returns where groups do, in sequences.

    It gives one group, unless every thread can have one and none is much more than a thread's share.
    """
    rows = edges[-1]
    count = min(2 * threads, rows // _MIN_GROUP_ROWS)
    if count >= threads > 1:
        groups = np.unique(np.abs(edges - np.linspace(0, rows, count + 1)[:, None]).argmin(1))
        if np.diff(edges[groups]).max() * threads <= rows * 1.1:
            return groups
    return np.array([0, len(edges) - 1])
