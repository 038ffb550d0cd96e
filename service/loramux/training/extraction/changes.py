"""What training changed, sorted by how an adapter can hold it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from loramux.adapters.blueprint import CLASSIFIERS
from loramux.errors import InvalidInput
from loramux.training.extraction.factors import BLOCK_ROWS, Difference
from loramux.training.extraction.pair import Pair

_FEW_ROWS = 0.05  # If no more than this share of a token table changed, those rows are kept exactly.


@dataclass(slots=True)
class Changes:
    factored: dict[str, Difference] = field(default_factory=dict)  # by layer
    whole: dict[str, Tensor] = field(default_factory=dict)  # by parameter
    copied_modules: list[str] = field(default_factory=list)  # PEFT's `modules_to_save`
    rows: dict[str, list[int]] = field(default_factory=dict)  # by token table or untied output layer
    lost: list[str] = field(default_factory=list)  # parameters that no adapter can change
    # The weights that the low-rank terms are added to, where they are not the fine-tune's.
    frozen: dict[str, Tensor] = field(default_factory=dict)


def find_changes(pair: Pair) -> Changes:
    network, changes = pair.network, Changes()
    changed = {name for name in network.weights if _differs(pair, name)}
    if not changed:
        raise InvalidInput(f"{pair.tuned.name} has the same weights as {pair.base.name}.")
    adaptable = network.adaptable_layers()
    tables = [*network.token_tables, *filter(None, [network.output_layer])]
    if any(f"{name}.weight" in changed for name in tables):
        _add_tables(pair, changes, tables, adaptable)

    for layer in network.layers:
        own = [name for name in network.weights if name.rpartition(".")[0] == layer]
        weight, bias = f"{layer}.weight", f"{layer}.bias"
        if pair.task in CLASSIFIERS and network.is_head(layer):
            _add_whole(pair, changes, layer.partition(".")[0], own)  # PEFT copies a head as one module.
        elif changed.isdisjoint(own) or layer not in adaptable:
            continue
        elif layer in tables or (layer in network.linear and weight in pair.base_weights):
            if weight in changed and layer not in tables:
                _add_factored(pair, changes, layer, pair.base_weights[weight])
            if bias in changed or (bias in own and layer in changes.copied_modules):
                changes.whole[bias] = network.weights[bias]
        else:
            _add_whole(pair, changes, layer, own)

    # A parameter that is tied to one that is kept changes with it.
    kept = {network.weights[name] for name in (*changes.whole, *(f"{name}.weight" for name in tables))}
    changes.lost = sorted(
        name for name in changed - changes.frozen.keys() if network.weights[name] not in kept
    )
    changes.frozen |= {name: pair.base_weights[name] for name in changes.lost}
    return changes


def _differs(pair: Pair, name: str) -> bool:
    own, other = pair.network.weights[name], pair.base_weights.get(name)
    if not all(block.isfinite().all() for block in torch.atleast_1d(own).split(BLOCK_ROWS)):
        raise InvalidInput(f"{name} of {pair.tuned.name} holds NaN or Inf: its training diverged.")
    return other is None or own.shape != other.shape or bool(_changed_rows(own, other).any())


def _changed_rows(own: Tensor, other: Tensor) -> Tensor:
    """Saving a model in 16 bits is not a change."""
    blocks = zip(*(torch.atleast_2d(weight).split(BLOCK_ROWS) for weight in (own, other)), strict=True)
    return torch.cat([(block != original.to(block.dtype)).flatten(1).any(1) for block, original in blocks])


def _add_whole(pair: Pair, changes: Changes, module: str, parameters: list[str]) -> None:
    changes.whole |= {name: pair.network.weights[name] for name in parameters}
    if module not in changes.copied_modules:
        changes.copied_modules.append(module)


def _add_factored(pair: Pair, changes: Changes, layer: str, start: Tensor) -> None:
    network = pair.network
    tuned = network.weights[f"{layer}.weight"]
    changes.frozen[f"{layer}.weight"] = start
    if isinstance(network.layers[layer], Conv1D):
        tuned, start = tuned.T, start.T
    changes.factored[layer] = Difference(tuned, start, is_table=layer in network.token_tables)


def _add_tables(pair: Pair, changes: Changes, tables: list[str], adaptable: set[str]) -> None:
    """The token table and the output layer: a few rows exactly, many in low rank, or else whole.

    Tied layers each get a low-rank term of their own, since they need different parts of the change.
    """
    network = pair.network
    weights = {name: network.weights[f"{name}.weight"] for name in tables}
    first, last = tables[0], tables[-1]
    is_tied = last == network.output_layer and weights[last] is weights[first]
    sources = [first] if is_tied or last != network.output_layer else [first, last]
    starts = {name: pair.base_weights[f"{name}.weight"] for name in tables}
    known = len(starts[first])
    added = len(weights[first]) - known
    # PEFT passes single rows on to tied layers by rules that hold only in these cases.
    takes_rows = is_tied == pair.base_is_tied and not pair.tuned.config.is_encoder_decoder
    changed = {
        name: _changed_rows(weights[name][:known], starts[name][: known + added]).nonzero()[:, 0].tolist()
        for name in tables
    }
    by_rows = {name for name in tables if takes_rows and len(changed[name]) <= _FEW_ROWS * known}
    # PEFT cannot give one layer both new rows and a low-rank term.
    if added < 0 or (added and len(by_rows) < len(tables)):
        changes.whole |= {f"{name}.weight": weights[name] for name in sources}
        changes.copied_modules += sources[1:]
        return

    for name in tables:
        if name in by_rows:
            if name in sources and (rows := [*changed[name], *range(known, known + added)]):
                changes.rows[name] = rows
        elif changed[name] and name in adaptable:
            _add_factored(pair, changes, name, starts[name])
