"""A finished draft, packed into the form that runs fastest."""

import numpy as np
import torch
from torch import Tensor

from loramux.adapters.adapter import Adapter, Edit, LowRankWeights
from loramux.adapters.draft import Draft
from loramux.adapters.saved_layers import vocabulary_projections
from loramux.errors import InvalidAdapter


def assemble(draft: Draft, head: str | None) -> Adapter:
    """The adapter shares no memory with the draft, whose tensors may be views of a mapped file."""
    projection = None
    if head:
        name = draft.heads[head].projection
        last = _folded(draft, name)
        bias = last.get("bias", torch.zeros(len(last["weight"])))
        projection = torch.cat([last["weight"], bias[:, None]], dim=1)
        del draft.edits[name]

    edits = {}
    for name, edit in draft.edits.items():
        if "weight" in edit.parameters:
            edit = Edit(parameters=_folded(draft, name))
        elif "bias" in edit.parameters:
            change = edit.parameters.pop("bias") - draft.layers[name].read("bias")
            change = change if edit.out_scale is None else change * edit.out_scale
            edit.shift = change if edit.shift is None else edit.shift + change
        edits[name] = edit
    low_rank = _take_low_rank(draft, edits)
    edits = {name: edit for name, edit in edits.items() if edit.parameters or edit.terms()}

    borrowed = Adapter(edits=edits, prompt=draft.prompt, prefix=draft.prefix, head=head)
    adapter = borrowed.converted(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
    # These are new already. Copying them would leave holes of their size between resident adapters, which malloc
    # keeps: up to a third more memory.
    adapter.low_rank, adapter.projection = low_rank, projection
    adapter.embedding_rows = _embedding_rows(draft)
    return adapter


def _folded(draft: Draft, name: str) -> dict[str, Tensor]:
    """All of a layer's parameters, with its edit's terms worked in."""
    layer, edit = draft.layers[name], draft.edits[name]
    parameters = {role: draft.parameter(name, role) for role in layer.shapes}
    if (
        "bias" in parameters
        and layer.kind == "linear"
        and len(parameters["bias"]) != len(parameters["weight"])
    ):
        raise InvalidAdapter(f"{name} was resized, but its bias was not saved.")
    if not edit.terms():
        return parameters
    # [outputs, inputs]
    weight = parameters["weight"].T if layer.kind == "embedding" else parameters["weight"]
    if edit.in_scale is not None:
        weight = weight * edit.in_scale
    if edit.down is not None and edit.up is not None:
        weight = weight + edit.up.T @ edit.down
    if edit.out_scale is not None:
        weight = weight * edit.out_scale[:, None]
        if "bias" in parameters:
            parameters["bias"] = parameters["bias"] * edit.out_scale
    if edit.shift is not None:
        parameters["bias"] = parameters.get("bias", 0) + edit.shift
    return parameters | {"weight": weight.T if layer.kind == "embedding" else weight}


def _take_low_rank(draft: Draft, edits: dict[str, Edit]) -> LowRankWeights | None:
    layout = np.zeros((draft.base.linear_layers, 2), dtype=np.int64)
    parts: list[Tensor] = []
    size = 0
    for name, edit in edits.items():
        index = draft.layers[name].index
        if index is not None and edit.down is not None and edit.up is not None:
            layout[index] = size, len(edit.down)
            size += edit.down.numel() + edit.up.numel()
            parts += edit.down, edit.up
            edit.down = edit.up = None
    if not parts:
        return None
    buffer = torch.cat([part.flatten() for part in parts])
    return LowRankWeights(buffer, layout, rank=int(layout[:, 1].max()), widest=draft.base.widest)


def _embedding_rows(draft: Draft) -> int | None:
    rows = {draft.sizes(name)[0] for name in draft.base.embeddings}
    rows |= {draft.sizes(name)[1] for name in vocabulary_projections(draft)}
    if len(rows) > 1:
        raise InvalidAdapter(
            f"The adapter's token table and output layer differ in size ({min(rows)} and {max(rows)} tokens). "
            "Save both, with `save_embedding_layers=True`."
        )
    count = rows.pop()
    return None if count == draft.base.trunk[draft.base.embeddings[0]].inputs else count
