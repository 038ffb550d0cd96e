"""Parameters that an adapter saved whole: heads, biases, norms and token tables."""

from loramux.adapters.draft import Draft
from loramux.adapters.token_tables import read_token_tables, vocabulary_projections


def read_saved_layers(draft: Draft) -> None:
    projections = {head.projection for head in draft.heads.values()}
    for role in ("weight", "bias"):
        for name in draft.having(role):
            layer = draft.layers[name]
            if role not in layer.shapes:
                continue
            shape: list[int | None] = list(layer.shapes[role])
            if name in vocabulary_projections(draft) or name in draft.base.embeddings:
                shape[0] = None
            elif name in projections:
                shape[0] = None if role == "weight" else draft.sizes(name)[1]
            if layer.transposed and role == "weight":
                draft.overrides[name].parameters[role] = draft.take(name, role, *reversed(shape)).T
            else:
                draft.overrides[name].parameters[role] = draft.take(name, role, *shape)
    read_token_tables(draft)
