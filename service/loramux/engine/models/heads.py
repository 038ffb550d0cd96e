"""The layers after the backbone, run on the few rows that need them.

A head is transformers' own `AutoModelFor...` class with its backbone replaced by a stub that passes rows through.
It is loaded with one backbone layer, which is enough to learn which of its weights the checkpoint holds, and to
prove that the stub changes nothing.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from loramux.adapters import blueprint as kinds
from loramux.engine.lora.table import Column, FlatAdapter
from loramux.engine.models import prequantized, pretrained
from loramux.engine.models.backbone import Backbone
from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine.models.convert import convert_layers
from loramux.engine.models.families import Shape, pooled_row
from loramux.engine.models.layers import Layers, Linear, float_matrix, is_bitsandbytes

logger = logging.getLogger(__name__)

_CLASSIFIERS = {
    kinds.SEQUENCE_CLASSIFIER: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    kinds.TOKEN_CLASSIFIER: transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    kinds.SPAN_FINDER: transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
}
_MODEL_CLASSES = {
    Shape.ENCODER: {
        kinds.MASKED_LM: transformers.MODEL_FOR_MASKED_LM_MAPPING,
        kinds.NEXT_SENTENCE: transformers.MODEL_FOR_NEXT_SENTENCE_PREDICTION_MAPPING,
        **_CLASSIFIERS,
    },
    Shape.DECODER: {kinds.LANGUAGE_MODEL: transformers.MODEL_FOR_CAUSAL_LM_MAPPING, **_CLASSIFIERS},
    Shape.ENCODER_DECODER: {
        kinds.LANGUAGE_MODEL: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        kinds.SEQUENCE_CLASSIFIER: _CLASSIFIERS[kinds.SEQUENCE_CLASSIFIER],
    },
}
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


class HeadModel:
    """A model for a task, whose backbone is a stub."""

    def __init__(self, model: Any, shape: Shape) -> None:
        self.model = model
        self._stub = _BackboneStub(model.base_model)
        self._id = model.config.eos_token_id if shape is Shape.ENCODER_DECODER else 1  # a row that is pooled
        if hasattr(model, "final_logits_bias"):  # BART's. It is added here, to fit an adapter's vocabulary.
            model.register_buffer("token_bias", model.final_logits_bias)
            model.final_logits_bias = torch.zeros(())
        if model.base_model is model:  # T5's language model is its own backbone.
            model.shared, model.encoder, model.decoder = None, self._stub, self._stub
        else:
            setattr(
                model, next(n for n, child in model.named_children() if child is model.base_model), self._stub
            )

    def __call__(self, rows: Tensor) -> Tensor:
        """[n, hidden] to [n, outputs]."""
        self._stub.rows = rows[:, None]
        ones = torch.ones((len(rows), 1), dtype=torch.long, device=rows.device)
        logits = _logits(self.model(input_ids=ones * self._id, attention_mask=ones)).reshape(len(rows), -1)
        bias = getattr(self.model, "token_bias", None)
        return (
            logits if bias is None else logits + nn.functional.pad(bias, (0, logits.shape[1] - bias.shape[1]))
        )


@dataclass
class Head:
    shell: HeadModel
    layers: Layers
    projection: str
    untrained: frozenset[str]
    aliases: dict[str, str]
    table_digest: str | None  # of a vocabulary projection
    declares_ties: bool

    def outputs(self, adapter: FlatAdapter | None) -> int:
        """How many labels or tokens it has, with this adapter."""
        return self.own_outputs(adapter) or self._last.out_features

    def own_outputs(self, adapter: FlatAdapter | None) -> int:
        """0 unless the adapter replaces its last layer."""
        return int(adapter.spec.table[self._last.row, Column.OUTPUTS]) if adapter else 0

    @property
    def _last(self) -> Any:
        return self.layers[self.projection]


class _Outputs(tuple[Any, ...]):
    """Stands in for any of transformers' output classes."""

    def __getattr__(self, name: str) -> Any:
        return {"last_hidden_state": self[0], "pooler_output": self[1]}.get(name)


class _BackboneStub(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.rows = torch.empty(0)  # [n, 1, hidden]
        self.pooler = getattr(backbone, "pooler", None)
        self.pooler_activation = getattr(
            backbone, "pooler_activation", None
        )  # ALBERT's pooler is a bare layer.

    def forward(self, *args: Any, **kwargs: Any) -> _Outputs:
        if self.pooler is None:
            return _Outputs((self.rows, None))
        if self.pooler_activation is None:
            return _Outputs((self.rows, self.pooler(self.rows)))
        return _Outputs((self.rows, self.pooler_activation(self.pooler(self.rows[:, 0]))))

    decoder = forward  # OPT calls its backbone by this name.


def load_heads(
    checkpoint: Checkpoint, config: Any, backbone: Backbone, quantization: str, sample: Tensor, ids: list[int]
) -> dict[str, Head]:
    """Those that the checkpoint or an adapter can supply. `sample` is [n, hidden] of the backbone's output."""
    heads = {}
    for kind, classes in _MODEL_CLASSES[backbone.shape].items():
        # Training a classifier leaves a tied vocabulary head in place, but no longer fit for the backbone.
        stale = kind not in kinds.CLASSIFIERS and any(_made_for(config, other) for other in kinds.CLASSIFIERS)
        # mBART's classifier starts its decoder with the text's last token, and the padded path does not.
        unserved = config.model_type == "mbart" and kind in kinds.CLASSIFIERS
        if type(config) in classes and not (stale or unserved):
            try:
                head = _load_head(kind, config, checkpoint, backbone, quantization, sample, ids)
            except (_Unfaithful, AttributeError, IndexError, TypeError) as error:
                logger.warning(
                    "%s is not served: its head does not run apart from the backbone (%s).", kind, error
                )
                continue
            if head:
                heads[kind] = head
    return heads


class _Unfaithful(Exception):
    pass


def _made_for(config: Any, kind: str) -> bool:
    return any(name.endswith(kinds.CLASSIFIERS[kind][1]) for name in config.architectures or ())


def _load_head(
    kind: str,
    config: Any,
    checkpoint: Checkpoint,
    backbone: Backbone,
    quantization: str,
    sample: Tensor,
    ids: list[int],
) -> Head | None:
    model_class = _MODEL_CLASSES[backbone.shape][kind][type(config)]
    config = _shallow(config)
    if kind == kinds.SPAN_FINDER:
        config.num_labels = 2  # a start and an end
    model, report = pretrained.load_model(model_class, checkpoint, config, ignore_mismatched_sizes=True)
    if any(map(is_bitsandbytes, model.modules())):
        model = model.dequantize()
    prequantized.widen(model)
    vocabulary = kind in kinds.VOCABULARY_HEADS
    output = model.get_output_embeddings() if vocabulary else None
    tied = output is not None and output.weight is model.get_input_embeddings().weight
    rows, expected = _run_whole(model, kind, backbone.shape, ids)
    shell = HeadModel(model, backbone.shape)

    names = {module: name for name, module in model.named_modules() if not any(module.children())}
    projection = names[output or [module for module in names if isinstance(module, nn.Linear)][-1]]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    leaves = {id(p): name for name, p in parameters.items() if name.rpartition(".")[0] in names.values()}
    aliases = {name: leaves[id(p)] for name, p in parameters.items() if leaves.get(id(p), name) != name}
    untrained = parameters.keys() & {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if kind not in kinds.CLASSIFIERS and untrained:
        return None
    if kind in kinds.CLASSIFIERS and not _made_for(config, kind):  # Another kind's last layer may fit it too.
        untrained |= {name for name in parameters if name.startswith(f"{projection}.")}

    actual = shell(rows)
    if not (actual - expected).float().norm() <= 0.02 * expected.float().norm():  # It may be in 16 bits.
        raise _Unfaithful("it answers differently")

    digest = kinds.table_digest(output.weight) if output is not None else None
    quantized = {projection: quantization} if vocabulary and quantization != "nf4" else {}
    layers = convert_layers(model, "", lambda name: quantized.get(name, "none"), backbone.context)
    declares_ties = bool(getattr(config, "tie_word_embeddings", False) and model._tied_weights_keys)
    head = Head(shell, layers, projection, frozenset(untrained), aliases, digest, declares_ties)
    last = layers[projection]
    assert isinstance(last, Linear)
    if tied and quantization != "int8":
        last.adopt(float_matrix(backbone.embedding.weight, last.bias, backbone.backend))
    shell(sample)  # This quantizes it.
    return head


def _shallow(config: Any) -> Any:
    config = copy.deepcopy(config)
    for name in _DEPTHS:
        if hasattr(config, name):
            setattr(config, name, 1)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    config.pad_token_id = 0  # Rows are already pooled; this only has to differ from the stub's ids.
    config.use_cache = False
    return config


def _run_whole(model: Any, kind: str, shape: Shape, ids: list[int]) -> tuple[Tensor, Tensor]:
    """The backbone's rows that this head would be given for a text, and what transformers makes of the text."""
    inputs = {"input_ids": torch.tensor([ids])}
    if shape is Shape.ENCODER_DECODER:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with _recorded(model.base_model if shape is Shape.ENCODER else model.get_decoder()) as calls:
        logits = _logits(model(**inputs))
    rows = calls[0][1][0][0]
    if kind in (kinds.SEQUENCE_CLASSIFIER, kinds.NEXT_SENTENCE):
        row = pooled_row(model.config, shape, ids)
        rows = rows.mean(0, keepdim=True) if row is None else rows[row : row + 1]
    return rows, logits.reshape(len(rows), -1)


def _logits(outputs: Any) -> Tensor:
    if hasattr(outputs, "start_logits"):
        return torch.stack([outputs.start_logits, outputs.end_logits], dim=-1)
    return outputs.logits


@contextmanager
def _recorded(module: nn.Module) -> Iterator[list[tuple[Any, Any]]]:
    """Records the arguments and the result of each call while it is open."""
    calls: list[tuple[Any, Any]] = []
    with module.register_forward_hook(lambda _, args, result: calls.append((args, result))):
        yield calls
