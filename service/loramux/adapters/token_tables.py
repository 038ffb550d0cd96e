"""The token table and the output layer, as they are once PEFT has loaded an adapter's file.

PEFT resizes the base, loads whole tables, and then lays the rows of `trainable_token_indices` over them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.adapters import keys
from loramux.adapters.blueprint import VOCABULARY_HEADS, table_digest
from loramux.adapters.draft import Draft
from loramux.errors import InvalidAdapter

ROW_ROLES = ("token_adapter.trainable_tokens_delta", "trainable_tokens_delta")


class _Rows(NamedTuple):
    indices: list[int]
    values: Tensor


def read_token_tables(draft: Draft) -> None:
    """Whole tables are already among the draft's overrides."""
    _share_saved_tables(draft)
    rows = _trained_rows(draft)
    _resize(draft, rows)
    _overlay(draft, rows)


def vocabulary_projections(draft: Draft) -> list[str]:
    return [head.projection for kind, head in draft.heads.items() if kind in VOCABULARY_HEADS]


def _tables(draft: Draft) -> list[str]:
    return [*draft.base.embeddings, *vocabulary_projections(draft)]


def _tied_tables(draft: Draft) -> list[str]:
    """The layers whose weight is one and the same tensor in the base."""
    return _tables(draft) if draft.base.tied else list(draft.base.embeddings)


def _declares_ties(draft: Draft) -> bool:
    """FLAN-T5 says that its output layer is tied, and it is not. T5's classifier does not say that its tables are."""
    return any(head.declares_ties for head in draft.heads.values())


def _saved(draft: Draft, name: str) -> Tensor | None:
    return draft.overrides[name].parameters.get("weight") if name in draft.overrides else None


def _share_saved_tables(draft: Draft) -> None:
    """A table loads in place, which changes the layers tied to it. One among `modules_to_save` is a copy, and
    its original is what loads in place. A table that equals the base's is dropped.
    """
    copies = draft.config.names("modules_to_save")

    def is_copy(name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in copies) and name in draft.saved_names

    def changed(name: str, table: Tensor) -> bool:
        return table_digest(table) != draft.base.table_digests.get(name)

    loaded = [
        original
        for name in draft.having(keys.ORIGINAL_TABLE)
        if changed(name, original := draft.take(name, keys.ORIGINAL_TABLE, None, draft.layers[name].outputs))
    ]
    for name in _tables(draft):
        if (table := _saved(draft, name)) is not None and not changed(name, table):
            del draft.overrides[name].parameters["weight"]
    shared = [name for name in _tied_tables(draft) if not is_copy(name)]
    loaded += [table for name in shared if (table := _saved(draft, name)) is not None]
    for name in shared if loaded else ():
        draft.overrides[name].parameters["weight"] = loaded[-1]


def _trained_rows(draft: Draft) -> dict[str, _Rows]:
    """By layer. Those tied to the input table take its rows, unless the config gives any of them other indices."""
    listed = draft.config.get("trainable_token_indices", (list, dict), {})
    source = draft.base.embeddings[0]
    by_ending = listed if isinstance(listed, dict) else {source: listed}

    def stated(name: str) -> list[object]:
        return [indices for ending, indices in by_ending.items() if f".{name}".endswith(f".{ending}")]

    tied = _tables(draft) if _declares_ties(draft) else [source]
    agreed = all(indices == stated(source)[0] for name in tied for indices in stated(name) if stated(source))
    followers = tied if agreed else [source]
    rows = {}
    for role in ROW_ROLES:
        for name in draft.having(role):
            if name not in _tables(draft) and draft.layers[name].kind != "embedding":
                raise InvalidAdapter(f"Single trained rows are served only on embeddings, not on {name}.")
            indices = next(iter(stated(name) or (stated(source) if name in followers else ())), None)
            if not isinstance(indices, list) or not all(type(i) is int and i >= 0 for i in indices):
                raise InvalidAdapter(f"`trainable_token_indices` must list the trained rows of {name}.")
            width = draft.layers[name].shapes["weight"][1]
            rows[name] = _Rows(indices, draft.take(name, role, len(indices), width))
    if source in rows:
        for name in followers:
            own = rows.get(name, rows[source])
            if own.indices == rows[source].indices and own.values.equal(rows[source].values):
                rows[name] = rows[source]
    return rows


def _resize(draft: Draft, rows: dict[str, _Rows]) -> None:
    """Gives every table the adapter's number of tokens, as `resize_token_embeddings` does by default."""
    count = _token_count(draft, rows)
    tied = _tied_tables(draft)
    resized: dict[str, Tensor] = {}
    for name in _tables(draft):
        layer = draft.layers[name]
        if _saved(draft, name) is None and (own := layer.shapes["weight"][0]) != count:
            origin = tied[0] if name in tied else name
            if origin not in resized:
                table = draft.layers[origin].read("weight")
                resized[origin] = _with_rows(table, count, table.mean(0))
            draft.overrides[name].parameters["weight"] = resized[origin]
            # An encoder-decoder's `shared` only lends its table to the others.
            if name != draft.base.embeddings[0] or len(draft.base.embeddings) == 1:
                _check_unsaved(draft, name, set(range(own, count)), rows.get(name))
        if "bias" in layer.shapes and len(bias := draft.parameter(name, "bias")) != count:
            if "bias" in draft.overrides[name].parameters:
                raise InvalidAdapter(f"The bias of {name} has {len(bias)} entries, for {count} tokens.")
            fill = torch.zeros(()) if draft.base.tied else bias.mean()
            draft.overrides[name].parameters["bias"] = _with_rows(bias, count, fill)


def _check_unsaved(draft: Draft, name: str, added: set[int], trained: _Rows | None) -> None:
    base = draft.base
    # Resizing ties FLAN-T5's output layer to its token table in transformers 5, and did not in 4.
    if _declares_ties(draft) and not base.tied and vocabulary_projections(draft):
        raise InvalidAdapter(
            f"The adapter was resized, and does not hold {name}. What resizing makes of that layer of "
            f"{base.name} depends on the version of transformers. Save the adapter with "
            "`save_embedding_layers=True`, with no LoRA on its token table or output layer."
        )
    if added.difference(trained.indices if trained else ()):
        draft.notices.append(
            f"The adapter does not hold its added tokens' rows of {name}, so they are the mean of the others, as "
            "`resize_token_embeddings` makes them. If it was trained with `mean_resizing=False`, save it with "
            "`save_embedding_layers=True`."
        )


def _token_count(draft: Draft, rows: dict[str, _Rows]) -> int:
    tables = [_saved(draft, name) for name in _tables(draft)]
    sizes = {len(table) for table in tables if table is not None}
    base_size = draft.layers[draft.base.embeddings[0]].inputs
    if not sizes:
        trained = {index for name in _tables(draft) if name in rows for index in rows[name].indices}
        return base_size + sum(index >= base_size for index in trained)
    # A base's table is often longer than its tokenizer, so adding a token may shorten it.
    needed = min(base_size, draft.base.vocabulary.tokenizer.get_vocab_size())
    if min(sizes) < needed and any(table is None for table in tables):
        sizes.add(base_size)
    if len(sizes) > 1:
        raise InvalidAdapter(
            f"The adapter's token table and output layer differ in size ({min(sizes)} and {max(sizes)} tokens). "
            "Was it trained on another base?"
        )
    return sizes.pop()


def _with_rows(table: Tensor, count: int, new_row: Tensor) -> Tensor:
    return torch.cat([table[:count], new_row.expand(max(0, count - len(table)), *table.shape[1:])])


def _overlay(draft: Draft, rows: dict[str, _Rows]) -> None:
    """Layers that end with the same table share one tensor."""
    tied = _tied_tables(draft)
    starts = {name: _saved(draft, name) for name in rows}
    results: dict[tuple[object, int], Tensor] = {}
    for name, (indices, values) in rows.items():
        start, origin = starts[name], tied[0] if name in tied else name
        key = (origin if start is None else id(start), id(values))
        if key not in results:
            table = draft.layers[origin].read("weight") if start is None else start
            if max(indices) >= len(table):
                raise InvalidAdapter(
                    f"`trainable_token_indices` lists row {max(indices)} of {name}, and the adapter and the base "
                    f"hold {len(table)} rows. If tokens were added, train them all, or save the adapter with "
                    "`save_embedding_layers=True`."
                )
            results[key] = table.index_copy(0, torch.tensor(indices), values)
        draft.overrides[name].parameters["weight"] = results[key]
