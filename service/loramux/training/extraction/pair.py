"""A fine-tune and its base, side by side, or the reason why one does not descend from the other.

transformers maps checkpoints into memory, so a weight is read from disk only when it is used.
"""

import copy
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from loramux.adapters.blueprint import CLASSIFIERS
from loramux.datafiles.inputs import InputTask
from loramux.datafiles.rows import Notify
from loramux.engine.models import families, pretrained
from loramux.engine.models.checkpoint import Checkpoint, locate
from loramux.engine.models.families import Shape
from loramux.errors import InvalidInput, LoramuxError, UnsupportedTask
from loramux.model_files.pooling import MODULES, Pooling, read_pooling
from loramux.model_files.reading import read_json, refuse_pointer
from loramux.training.bases import AUTO_CLASSES
from loramux.training.extraction.network import Network

_AUTO_CLASSES: dict[Any, str] = {
    **AUTO_CLASSES,
    "question-answering": "AutoModelForQuestionAnswering",
    "feature-extraction": "AutoModel",
}
_LABELLING: tuple[InputTask, ...] = ("text-classification", "token-classification", "question-answering")
# The first is what a checkpoint of that shape does when its config names no class.
_TASKS: dict[Shape, tuple[InputTask, ...]] = {
    Shape.ENCODER: ("fill-mask", "feature-extraction", *_LABELLING),
    Shape.DECODER: ("text-generation", "feature-extraction", *_LABELLING),
    Shape.ENCODER_DECODER: ("summarization", "translation", "text-classification"),
}
_HEAD_SETTINGS = ("id2label", "label2id", "problem_type")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_COMPARED_ROWS = 64
_MIN_COSINE = 0.5  # A fine-tune's weights have about 0.99 with its base's, and separate trainings about 0.
_TOLERANCE = 1e-4  # of the largest output


@dataclass(frozen=True, slots=True)
class Source:
    name: str  # as the user gave it
    checkpoint: Checkpoint
    config: Any

    @property
    def folder(self) -> Path:
        return self.checkpoint.path


@dataclass(frozen=True, slots=True)
class Pair:
    task: InputTask
    tuned: Source
    base: Source
    tokenizer: Any
    network: Network  # the fine-tune
    base_weights: dict[str, Tensor]  # by the fine-tune's names; only those that the base's files hold
    base_is_tied: bool  # its output layer's weight is its token table
    pooling: Pooling | None  # for embeddings


def open_source(name: str) -> Source:
    checkpoint = locate(name)
    with _naming(name):
        if read_json(checkpoint.path / transformers.CONFIG_NAME).get("quantization_config"):
            raise InvalidInput(f"{name} is quantized. Extraction needs both models in floating point.")
        for file in checkpoint.weight_files:
            refuse_pointer(file)
        return Source(name, checkpoint, pretrained.load_config(checkpoint, name))


def choose_task(tuned: Source, given: InputTask | None) -> InputTask:
    config = tuned.config
    tasks = _TASKS[families.shape_of(config, tuned.name)]
    classes = {task: found.__name__ for task in tasks if (found := _model_class(config, task))}
    if given:
        if given not in classes:
            raise UnsupportedTask(f"{given} is not served on {config.model_type} models.")
        return given
    saved_as = next(iter(config.architectures or ()), "ForPreTraining")
    task = next((task for task, name in classes.items() if name == saved_as), None)
    if task not in CLASSIFIERS and "feature-extraction" in classes and (tuned.folder / MODULES).exists():
        return "feature-extraction"
    if task is None and not saved_as.endswith(("ForPreTraining", "WithLMHeadModel")):
        raise UnsupportedTask(
            f"{tuned.name} is a {saved_as}, which is not served. If it also fits one of "
            f"{', '.join(classes)}, say which with --task."
        )
    return task or tasks[0]


def load_pair(tuned: Source, base: Source, task: InputTask, notify: Notify) -> Pair:
    if tuned.config.model_type != base.config.model_type:
        raise unrelated(
            tuned, base, f"it is a {tuned.config.model_type} model, and the base a {base.config.model_type}"
        )
    model, missing = _load(tuned, tuned.config, task)
    if missing:
        raise InvalidInput(f"{tuned.name} has no trained weights for {task}: it lacks {min(missing)}.")
    if task == "text-classification" and model.config.pad_token_id is None:
        model.config.pad_token_id = (
            -1
        )  # A decoder's classifier needs one for a batch, though nothing is padded.
    base_config = copy.deepcopy(base.config)
    for name in _HEAD_SETTINGS:
        setattr(base_config, name, getattr(tuned.config, name))
    base_model, missing = _load(base, base_config, task)
    if missing and task not in CLASSIFIERS:
        raise UnsupportedTask(f"{base.name} has no trained weights for {task}: it lacks {min(missing)}.")
    base_weights = {
        name: weight.detach()
        for name, weight in base_model.named_parameters(remove_duplicate=False)
        if name not in missing
    }
    output = base_model.get_output_embeddings()
    is_tied = output is not None and output.weight is base_model.get_input_embeddings().weight

    tokenizer = _tokenizer(tuned, base, notify)
    pooling = _pooling(tuned, base, tokenizer) if task == "feature-extraction" else None
    pair = Pair(task, tuned, base, tokenizer, Network(model), base_weights, is_tied, pooling)
    _check_shapes(pair)
    _check_resemblance(pair)
    _check_settings(pair)
    return pair


def unrelated(tuned: Source, base: Source, reason: str) -> InvalidInput:
    return InvalidInput(f"{tuned.name} does not descend from {base.name}: {reason}.")


def _model_class(config: Any, task: InputTask) -> Any:
    return getattr(transformers, _AUTO_CLASSES[task])._model_mapping.get(type(config), None)


def _load(source: Source, config: Any, task: InputTask) -> tuple[Any, set[str]]:
    """The model, and the names of the parameters that its files lack."""
    with _naming(source.name):
        model, report = pretrained.load_model(
            _model_class(config, task), source.checkpoint, config, ignore_mismatched_sizes=True
        )
    if task == "feature-extraction" and getattr(model, "pooler", None) is not None:
        model.pooler = None  # Embeddings are pooled from the last layer.
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return model, missing & dict(model.named_parameters(remove_duplicate=False)).keys()


def _tokenizer(tuned: Source, base: Source, notify: Notify) -> Any:
    source = tuned
    if not any(any(tuned.folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        notify(f"{tuned.name} has no tokenizer, so the base's is used.")
        source = base
    with _naming(source.name):
        return transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)


def _pooling(tuned: Source, base: Source, tokenizer: Any) -> Pooling:
    """As the server chooses it."""
    width, limit = tuned.config.hidden_size, int(tokenizer.model_max_length)
    mode = "lasttoken" if families.shape_of(tuned.config, tuned.name) is Shape.DECODER else "mean"
    saved = read_pooling(tuned.folder, width, limit) or read_pooling(base.folder, width, limit)
    return saved or Pooling([mode], width)


def _check_shapes(pair: Pair) -> None:
    network = pair.network
    for depth in ("num_hidden_layers", "num_decoder_layers", "decoder_layers"):
        own, other = (getattr(source.config, depth, None) for source in (pair.tuned, pair.base))
        if own != other:
            raise unrelated(pair.tuned, pair.base, f"it has {own} layers, and the base {other}")
    for name, weight in network.weights.items():
        if pair.task in CLASSIFIERS and (network.is_head(name) or ".pooler." in name):
            continue
        if name not in pair.base_weights:
            raise unrelated(pair.tuned, pair.base, f"the base has no {name}")
        own, other = list(weight.shape), list(pair.base_weights[name].shape)
        vocabularies = [source.config.vocab_size for source in (pair.tuned, pair.base)]
        if own != other and (own[1:] != other[1:] or [own[0], other[0]] != vocabularies):
            raise unrelated(pair.tuned, pair.base, f"its {name} has shape {own}, and the base's {other}")


def _check_resemblance(pair: Pair) -> None:
    cosines = []
    for name in pair.network.linear:
        own, other = pair.network.weights[f"{name}.weight"], pair.base_weights.get(f"{name}.weight")
        if other is not None and other.shape == own.shape:
            own, other = (weight[:_COMPARED_ROWS].float().flatten() for weight in (own, other))
            cosines.append(float(torch.cosine_similarity(own, other, 0).nan_to_num(1)))  # NaN is named later.
    if (cosine := statistics.median(cosines)) < _MIN_COSINE:
        raise unrelated(
            pair.tuned,
            pair.base,
            f"their weights have a cosine similarity of {cosine:.2f}, and a fine-tune's is near 1",
        )


def _check_settings(pair: Pair) -> None:
    """An adapter runs with the base's config. Most differences, such as dropout, change no answer."""
    own, config = pair.tuned.config, copy.deepcopy(pair.base.config)
    for name in (
        *_HEAD_SETTINGS,
        "pad_token_id",
        "vocab_size",
        "dtype",
        "tie_word_embeddings",
        "architectures",
    ):
        setattr(config, name, getattr(own, name, None))
    differing = [
        name
        for name in type(own)().to_dict()
        if getattr(own, name, None) != getattr(config, name, None)
        and not any(part in name for part in ("drop", "_name_or_path", "transformers_version", "use_cache"))
    ]
    if not differing:
        return
    expected, actual = pair.network.probe(), Network(_load(pair.tuned, config, pair.task)[0]).probe()
    if (actual - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise InvalidInput(
            f"{pair.tuned.name} answers differently with the config of {pair.base.name}, and an adapter cannot "
            f"change that. They differ in {', '.join(differing)}."
        )


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except LoramuxError:
        raise
    except Exception as error:  # safetensors, tokenizers and pickle each have errors of their own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InvalidInput(f"Cannot load {name}: {cause}") from error
