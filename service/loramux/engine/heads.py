"""The layers after the trunk, run on the few rows that need them.

A head is transformers' own `AutoModelFor...` class with its trunk replaced by a stub that passes rows through.
It is loaded with one trunk layer, which is enough to learn which of its weights the checkpoint holds.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from loramux.adapters import blueprint as kinds
from loramux.engine.checkpoint import Checkpoint
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.convert import convert_layers
from loramux.engine.layers.linear import FloatMatrix, Linear

_MODEL_CLASSES = {
    kinds.MASKED_LM: transformers.MODEL_FOR_MASKED_LM_MAPPING,
    kinds.LANGUAGE_MODEL: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    kinds.SEQUENCE_CLASSIFIER: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    kinds.TOKEN_CLASSIFIER: transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}


@dataclass
class Head:
    shell: Any
    layers: dict[str, nn.Module]
    projection: str
    untrained: frozenset[str]
    aliases: dict[str, str]
    table_digest: str | None  # of a vocabulary projection
    own_projection: Tensor | None = None  # a classifier's, as `Adapter.projection`

    def __call__(self, rows: Tensor) -> Tensor:
        """[n, hidden] to a vocabulary head's logits, or to what a classifier's projection takes."""
        stub = self.shell.base_model
        stub.rows = rows[:, None]
        ones = torch.ones((len(rows), 1), dtype=torch.long, device=rows.device)
        return self.shell(input_ids=ones, attention_mask=ones).logits.reshape(len(rows), -1)


class _Outputs(tuple[Any, ...]):
    """Stands for any of transformers' output classes."""

    def __getattr__(self, name: str) -> Any:
        return {"last_hidden_state": self[0], "pooler_output": self[1]}.get(name)


class _TrunkStub(nn.Module):
    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.rows = torch.empty(0)  # [n, 1, hidden]
        self.pooler = getattr(trunk, "pooler", None)
        self.pooler_activation = getattr(trunk, "pooler_activation", None)  # ALBERT's pooler is a bare layer.

    def forward(self, *args: Any, **kwargs: Any) -> _Outputs:
        if self.pooler is None:
            return _Outputs((self.rows, None))
        if self.pooler_activation is None:
            return _Outputs((self.rows, self.pooler(self.rows)))
        return _Outputs((self.rows, self.pooler_activation(self.pooler(self.rows[:, 0]))))


def head_kinds(config: Any, causal: bool) -> list[str]:
    other_language_model = kinds.MASKED_LM if causal else kinds.LANGUAGE_MODEL
    return [
        kind
        for kind, classes in _MODEL_CLASSES.items()
        if type(config) in classes and kind != other_language_model
    ]


def load_head(
    kind: str,
    checkpoint: Checkpoint,
    config: Any,
    sample: Tensor,
    quantization: str,
    backend: Backend,
    table: Tensor,
) -> Head | None:
    """None for a head that neither the checkpoint nor an adapter can supply.

    `sample` is [n, hidden] of the trunk's output. `table` is the trunk's token table, for tied heads to share.
    """
    config = copy.deepcopy(config)
    config.num_hidden_layers = 1
    config.pad_token_id = 0  # Rows are already pooled; this only has to differ from the stub's ids.
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    shell, report = _MODEL_CLASSES[kind][type(config)].from_pretrained(
        checkpoint.path, config=config, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
    )
    vocabulary = kind in kinds.VOCABULARY_HEADS
    output = shell.get_output_embeddings() if vocabulary else None
    tied = output is not None and output.weight is shell.get_input_embeddings().weight
    setattr(shell, shell.base_model_prefix, _TrunkStub(shell.base_model))

    names = {module: name for name, module in shell.named_modules() if not any(module.children())}
    projection = names[output or [module for module in names if isinstance(module, nn.Linear)][-1]]
    parameters = dict(shell.named_parameters(remove_duplicate=False))
    leaves = {id(p): name for name, p in parameters.items() if name.rpartition(".")[0] in names.values()}
    aliases = {name: leaves[id(p)] for name, p in parameters.items() if leaves.get(id(p), name) != name}
    untrained = {
        *report["missing_keys"],
        *(mismatch[0] for mismatch in report["mismatched_keys"]),
    } & parameters.keys()
    if kind in kinds.CLASSIFIERS:
        # A token classifier's last layer would fit a text classifier too.
        if not any(name.endswith(kinds.CLASSIFIERS[kind][1]) for name in config.architectures or ()):
            untrained |= {name for name in parameters if name.startswith(f"{projection}.")}
    elif untrained:
        return None

    digest = kinds.table_digest(output.weight) if output is not None else None
    quantized = {projection: "int8"} if vocabulary and quantization == "int8" else {}
    layers = convert_layers(shell, lambda name: quantized.get(name, "none"), backend)
    head = Head(shell, layers, projection, frozenset(untrained), aliases, digest)
    last = layers[projection]
    assert isinstance(last, Linear)
    if tied and not quantized:
        last.adopt(FloatMatrix(table, last.bias))
    if not vocabulary:
        weight = last.convert(sample).dense().to(backend.dtype)
        bias = weight.new_zeros(len(weight)) if last.bias is None else last.bias
        head.own_projection = torch.cat([weight, bias[:, None]], dim=1)
        shell.set_submodule(projection, nn.Identity())
    head(sample)
    return head
