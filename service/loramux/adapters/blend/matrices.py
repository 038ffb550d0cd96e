"""The sources' LoRA matrices side by side, so that each layer's BA is the weighted sum of theirs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loramux.adapters.adapter import is_finite
from loramux.adapters.blend.source import Source
from loramux.adapters.blueprint import Layer
from loramux.adapters.methods import lora
from loramux.errors import InvalidAdapter

_BIAS = "lora_B.bias"


def concatenate(
    sources: Sequence[Source], max_rank: int, spell: Callable[[str], str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and their settings for adapter_config.json. `spell` gives a layer's name in the files.

    PEFT pads every layer to the sum of all ranks. Here a layer has only the ranks of the sources that adapt it.
    """
    adapting: dict[str, list[Source]] = defaultdict(list)
    layers: dict[str, Layer] = {}
    for source in sources:
        for name in source.lora_layers:
            adapting[name].append(source)
            layers[name] = source.loaded.draft.layers[name]
    if not adapting:
        raise InvalidAdapter("None of the sources has LoRA matrices.")
    ranks = {name: _rank(name, owners, max_rank) for name, owners in adapting.items()}
    [(usual_rank, _)] = Counter(ranks.values()).most_common(1)
    has_bias = any(role == _BIAS for source in sources for _, role in source.loaded.draft.places.values())

    tensors: dict[str, Tensor] = {}
    for name, owners in adapting.items():
        embedding = layers[name].kind == "embedding"
        if embedding and has_bias:
            raise InvalidAdapter(
                f"`{owners[0].name}` adapts the embedding {name}, and another source has `lora_bias`. "
                "PEFT cannot load an adapter with both."
            )
        down, up, bias = _weighted(name, owners)
        unscale = ranks[name] / usual_rank  # Readers scale by `lora_alpha` / rank.
        down_role, up_role = lora.matrix_roles(embedding)
        own = {down_role: down, up_role: up.T * unscale} | ({_BIAS: bias * unscale} if has_bias else {})
        if not all(map(is_finite, own.values())):
            raise InvalidAdapter(f"The blend's weights are so large that {name} overflows.")
        tensors |= {f"{spell(name)}.{role}": tensor for role, tensor in own.items()}
    return tensors, {
        "r": usual_rank,
        "lora_alpha": usual_rank,
        "rank_pattern": _rank_pattern({spell(name): rank for name, rank in ranks.items()}, usual_rank),
        "target_modules": [spell(name) for name in adapting],
        "lora_bias": has_bias,
        "fan_in_fan_out": any(layer.transposed for layer in layers.values()),
    }


def _matrices(source: Source, name: str) -> tuple[Tensor, Tensor]:
    override = source.loaded.draft.overrides[name]
    assert override.down is not None and override.up is not None
    return override.down, override.up


def _rank(name: str, owners: Sequence[Source], max_rank: int) -> int:
    ranks = {source.name: len(_matrices(source, name)[0]) for source in owners}
    if (total := sum(ranks.values())) > max_rank:
        parts = ", ".join(f"{rank} from `{source}`" for source, rank in ranks.items())
        raise InvalidAdapter(
            f"The blend would have rank {total} on {name} ({parts}), and this server's limit is {max_rank}."
        )
    return total


def _weighted(name: str, owners: Sequence[Source]) -> tuple[Tensor, Tensor, Tensor]:
    """[rank, inputs], [rank, outputs] and [outputs], with each source's weight and scaling in the last two."""
    downs, ups, biases = [], [], []
    for source in owners:
        down, up = _matrices(source, name)
        downs.append(down)
        ups.append(up * source.weight)
        # Not the override's `shift`, which also holds the change to the layer's own bias.
        draft = source.loaded.draft
        if (bias := source.loaded.tensors.get(f"{draft.saved_names[name]}.{_BIAS}")) is not None:
            biases.append(bias.float() * lora.scaling(draft, name, len(down)) * source.weight)
    return torch.cat(downs), torch.cat(ups), sum(biases, torch.zeros(ups[0].shape[1]))


def _rank_pattern(ranks: dict[str, int], usual_rank: int) -> dict[str, int]:
    """Few patterns, since readers try each on every layer. No two match the same layer."""
    by_ending: dict[str, dict[str, int]] = defaultdict(dict)
    for name, rank in ranks.items():
        by_ending[name.rpartition(".")[2]][name] = rank
    patterns = {}
    for ending, own in by_ending.items():
        if len(set(own.values())) == 1:
            patterns[re.escape(ending)] = max(own.values())
        else:
            patterns |= {f"^{re.escape(name)}": rank for name, rank in own.items()}
    return {pattern: rank for pattern, rank in patterns.items() if rank != usual_rank}
