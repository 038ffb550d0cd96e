"""A finished draft, with each layer's changes in their simplest form."""

from torch import Tensor

from loramux.adapters.adapter import Adapter, LayerOverride, Traits
from loramux.adapters.draft import Draft
from loramux.errors import InvalidAdapter


def assemble(draft: Draft, head: str | None) -> Adapter:
    """A classifier's last layer is always whole, since its width is the adapter's own."""
    projection = draft.heads[head].projection if head else None
    overrides = {projection: LayerOverride(parameters=_folded(draft, projection))} if projection else {}
    for name, override in draft.overrides.items():
        if name == projection:
            continue
        if "weight" in override.parameters:
            override = LayerOverride(parameters=_folded(draft, name))
        elif "bias" in override.parameters:
            change = override.parameters.pop("bias") - draft.layers[name].read("bias")
            change = change if override.out_scale is None else change * override.out_scale
            override.shift = change if override.shift is None else override.shift + change
        if override.parameters or override.terms():
            overrides[name] = override
    traits = Traits(
        head=head,
        embedding_rows=_embedding_rows(draft),
        prompt_tokens=0 if draft.prompt is None else len(draft.prompt),
        prefix_tokens=0 if draft.prefix is None else draft.prefix.shape[2],
    )
    return Adapter(traits, overrides, draft.prompt, draft.prefix)


def _folded(draft: Draft, name: str) -> dict[str, Tensor]:
    """All of a layer's parameters, with its override's terms worked in."""
    layer, override = draft.layers[name], draft.overrides[name]
    parameters = {role: draft.parameter(name, role) for role in layer.shapes}
    if (
        "bias" in parameters
        and layer.kind == "linear"
        and len(parameters["bias"]) != len(parameters["weight"])
    ):
        raise InvalidAdapter(f"{name} was resized, but its bias was not saved.")
    if not override.terms():
        return parameters
    # [outputs, inputs]
    weight = parameters["weight"].T if layer.kind == "embedding" else parameters["weight"]
    if override.in_scale is not None:
        weight = weight * override.in_scale
    if override.down is not None and override.up is not None:
        weight = weight + override.up.T @ override.down
    if override.out_scale is not None:
        weight = weight * override.out_scale[:, None]
        if "bias" in parameters:
            parameters["bias"] = parameters["bias"] * override.out_scale
    if override.shift is not None:
        parameters["bias"] = parameters.get("bias", 0) + override.shift
    return parameters | {"weight": weight.T if layer.kind == "embedding" else weight}


def _embedding_rows(draft: Draft) -> int | None:
    table = draft.base.embeddings[0]
    count = draft.sizes(table)[0]
    return None if count == draft.layers[table].inputs else count
