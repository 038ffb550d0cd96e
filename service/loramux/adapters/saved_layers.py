"""Parameters that an adapter saved whole: heads, biases, norms, token tables and single tokens' rows."""

import torch

from loramux.adapters.blueprint import VOCABULARY_HEADS, table_digest
from loramux.adapters.draft import Draft
from loramux.errors import InvalidAdapter

_TOKEN_ROWS = ("token_adapter.trainable_tokens_delta", "trainable_tokens_delta")


def read_saved_layers(draft: Draft) -> None:
    projections = {head.projection for head in draft.heads.values()}
    for role in ("weight", "bias"):
        for name in draft.having(role):
            layer = draft.layers[name]
            if role not in layer.shapes:
                continue
            shape: list[int | None] = list(layer.shapes[role])
            if name in projections or name in draft.base.embeddings:
                shape[0] = None if role == "weight" else draft.sizes(name)[1]
            if layer.transposed and role == "weight":
                draft.edits[name].parameters[role] = draft.take(name, role, *reversed(shape)).T
            else:
                draft.edits[name].parameters[role] = draft.take(name, role, *shape)
    _drop_unchanged_tables(draft)
    _share_tied_tables(draft)
    _read_token_rows(draft)


def vocabulary_projections(draft: Draft) -> list[str]:
    return [head.projection for kind, head in draft.heads.items() if kind in VOCABULARY_HEADS]


def _tables(draft: Draft) -> list[str]:
    """The layers whose weight is one and the same table in the base."""
    return [*draft.base.embeddings, *(vocabulary_projections(draft) if draft.base.tied else ())]


def _drop_unchanged_tables(draft: Draft) -> None:
    for name in {*draft.base.embeddings, *vocabulary_projections(draft)} & draft.edits.keys():
        saved = draft.edits[name].parameters
        if "weight" in saved and table_digest(saved["weight"]) == draft.base.table_digests.get(name):
            del saved["weight"]


def _share_tied_tables(draft: Draft) -> None:
    """PEFT loads a table in place, which changes the layers tied to it, unless it is among `modules_to_save`:
    those are copies."""
    copies = draft.config.names("modules_to_save")

    def is_copy(name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in copies) and name in draft.saved_names

    shared = [name for name in _tables(draft) if not is_copy(name)]
    saved = [draft.edits[name].parameters.get("weight") for name in shared if name in draft.edits]
    if tables := [table for table in saved if table is not None]:
        for name in shared:
            draft.edits[name].parameters["weight"] = tables[-1]


def _read_token_rows(draft: Draft) -> None:
    """`trainable_token_indices`: a few rows of a table, which follow it into the layers tied to it."""
    for role in _TOKEN_ROWS:
        for name in draft.having(role):
            indices = draft.config.get("trainable_token_indices", (list, dict))
            if isinstance(indices, dict):
                indices = next((ids for end, ids in indices.items() if name.endswith(end)), None)
            if name not in {*draft.base.embeddings, *vocabulary_projections(draft)}:
                raise InvalidAdapter(f"Single trained rows are served only on token tables, not on {name}.")
            table = draft.parameter(name, "weight")
            if not isinstance(indices, list) or not all(
                type(i) is int and 0 <= i < len(table) for i in indices
            ):
                raise InvalidAdapter(
                    f"`trainable_token_indices` must list rows of {name}, which has {len(table)}. "
                    "If tokens were added, save the adapter with `save_embedding_layers=True`."
                )
            rows = draft.take(name, role, len(indices), table.shape[1])
            table = table.index_copy(0, torch.tensor(indices), rows)
            for twin in _tables(draft) if name in _tables(draft) else [name]:
                draft.edits[twin].parameters["weight"] = table
