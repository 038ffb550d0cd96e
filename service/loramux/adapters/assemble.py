"""A finished draft, with each layer's changes in their simplest form."""

from torch import Tensor

from loramux.adapters.adapter import Adapter, Edit, Traits
from loramux.adapters.draft import Draft
from loramux.errors import InvalidAdapter


def assemble(draft: Draft, head: str | None) -> Adapter:
    """A classifier's last layer is always whole, since its width is the adapter's own."""
    projection = draft.heads[head].projection if head else None
    edits = {projection: Edit(parameters=_folded(draft, projection))} if projection else {}
    for name, edit in draft.edits.items():
        if name == projection:
            continue
        if "weight" in edit.parameters:
            edit = Edit(parameters=_folded(draft, name))
        elif "bias" in edit.parameters:
            change = edit.parameters.pop("bias") - draft.layers[name].read("bias")
            change = change if edit.out_scale is None else change * edit.out_scale
            edit.shift = change if edit.shift is None else edit.shift + change
        if edit.parameters or edit.terms():
            edits[name] = edit
    traits = Traits(
        head=head,
        embedding_rows=_embedding_rows(draft),
        prompt_tokens=0 if draft.prompt is None else len(draft.prompt),
        prefix_tokens=0 if draft.prefix is None else draft.prefix.shape[2],
    )
    return Adapter(traits, edits, draft.prompt, draft.prefix)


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


def _embedding_rows(draft: Draft) -> int | None:
    table = draft.base.embeddings[0]
    count = draft.sizes(table)[0]
    return None if count == draft.layers[table].inputs else count
