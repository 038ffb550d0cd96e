"""How a text becomes one vector, as a model's sentence-transformers files say."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from loramux.errors import InvalidModelFile
from loramux.model_files.keys import Keys, invalid, unsupported
from loramux.model_files.reading import read_json, refuse_pointer

MODULES = "modules.json"
GENERAL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"

Layer = Callable[[np.ndarray], np.ndarray]

# Each takes [tokens, hidden] and the first row's position. Old files name them by flags, in this order.
_MODES: dict[str, tuple[str, Callable[[np.ndarray, int], np.ndarray]]] = {
    "cls": ("cls_token", lambda rows, _: rows[0]),
    "max": ("max_tokens", lambda rows, _: rows.max(0)),
    "mean": ("mean_tokens", lambda rows, _: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows, _: rows.sum(0) / len(rows) ** 0.5),
    "weightedmean": (
        "weightedmean_tokens",
        lambda rows, at: np.average(rows, 0, at + 1 + np.arange(len(rows))),
    ),
    "lasttoken": ("lasttoken", lambda rows, _: rows[-1]),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")  # of torch.nn
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_LOADING = (
    "model_kwargs",
    "model_args",
    "config_kwargs",
    "config_args",
    "processor_kwargs",
    "tokenizer_args",
)
_HARMLESS_IN_LOADING = {"trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "padding_side"}
# sentence-transformers gives a template its messages as lists of parts if it holds one of these.
_WANTS_PARTS = re.compile(r"""content\[0\]|\.type|['"]type['"]|message\.content\[""")

# By file, or by the kind of module whose settings they are.
KEYS = {
    GENERAL: Keys(
        honoured={"prompts", "default_prompt_name", "truncate_dim"},
        harmless={"__version__", "sentence_transformers", "requirements", "similarity_fn_name"},
        refused={"model_type": "SentenceTransformer"},
    ),
    MODULES: Keys(honoured={"type", "path"}, harmless={"idx", "name", "kwargs"}),
    "Transformer": Keys(
        honoured={"max_seq_length", "do_lower_case", "modality_config", "processing_kwargs", *_LOADING},
        # The last three apply only to `encode_query` and `encode_document`.
        harmless={"backend", "model_name_or_path", "unpad_inputs",
                  "query_length", "document_length", "query_expansion"},
        refused={
            "transformer_task": "feature-extraction",
            "module_output_name": "token_embeddings",
            "tokenizer_name_or_path": None,
        },
    ),
    "Pooling": Keys(
        honoured={"pooling_mode", "include_prompt", *(f"pooling_mode_{flag}" for flag, _ in _MODES.values())},
        harmless={"embedding_dimension", "word_embedding_dimension"},
    ),
    "Dense": Keys(
        honoured={"activation_function", "use_residual"},
        harmless={"in_features", "out_features", "bias", "init_weight", "init_bias"},  # The weights say.
        refused=_ON_THE_VECTOR,
    ),
    "Normalize": Keys(refused=_ON_THE_VECTOR),
    "Dropout": Keys(harmless={"dropout"}),
}  # fmt: skip


@dataclass
class Messages:
    """The text goes through the chat template, as a user's message after the prompt as the system's."""

    as_parts: bool | None  # None if the template decides
    add_generation_prompt: bool

    def of(self, prompt: str, text: str, template_source: str) -> list[dict[str, Any]]:
        as_parts = bool(_WANTS_PARTS.search(template_source)) if self.as_parts is None else self.as_parts
        return [
            {"role": role, "content": [{"type": "text", "text": content}] if as_parts else content}
            for role, content in (("system", prompt), ("user", text))
            if content
        ]


@dataclass
class Pooling:
    modes: list[str]
    size: int  # of a vector, before it is cut to `dimensions`
    limit: int = 1 << 30  # tokens that the model was trained to embed
    prompt: str = ""  # goes before every text
    # Those that a request may name instead. sentence-transformers always has these two.
    prompts: dict[str, str] = field(default_factory=lambda: {"query": "", "document": ""})
    pools_prompt: bool = True
    lowercase: bool = False
    messages: Messages | None = None
    layers: list[Layer] = field(default_factory=list)
    normalizes: bool = False  # after the layers
    dimensions: int | None = None  # how many of the first are kept, after that

    def pool(self, rows: np.ndarray, first: int = 0) -> np.ndarray:
        """`first` is the position of the first of `rows`."""
        return np.concatenate([_MODES[mode][1](rows, first) for mode in self.modes]).astype(np.float32)

    def finish(self, vector: np.ndarray, normalize: bool | None = None) -> np.ndarray:
        """With `normalize` None, the files decide."""
        for layer in self.layers:
            vector = layer(vector)
        if normalize is None and self.normalizes:
            vector = _normalized(vector)
        vector = vector[: self.dimensions]
        return _normalized(vector) if normalize else vector


def read_pooling(folder: Path, hidden_size: int, tokenizer_limit: int) -> Pooling | None:
    """None if the folder has no sentence-transformers files."""
    modules = read_json(folder / MODULES, list)
    if not modules:
        return None
    try:
        pooling = Pooling([], hidden_size, tokenizer_limit)
        _read_general(read_json(folder / GENERAL), pooling)
        _read_transformer(_transformer_settings(folder), pooling)
        if _kind(modules[0]) != "Transformer" or modules[0]["path"] not in ("", "."):
            raise InvalidModelFile(f"The first module in {MODULES} must be a Transformer in the same folder.")
        for module in modules[1:]:
            _read_module(folder, module, pooling)
        if not pooling.modes:
            raise InvalidModelFile(f"{MODULES} names no Pooling module.")
        whole = replace(pooling, dimensions=None)
        pooling.size = len(whole.finish(whole.pool(np.zeros((1, hidden_size), np.float32))))
    except (AttributeError, KeyError, TypeError, ValueError, OSError, SafetensorError) as error:
        raise InvalidModelFile(
            f"The sentence-transformers files are damaged, or do not fit the model ({type(error).__name__}). "
            "Save the model again."
        ) from None
    return pooling


def _kind(module: dict[str, Any]) -> str:
    """The class's name, or its whole path if it is not the library's own."""
    return module["type"].rpartition(".")[2] if "sentence_transformers." in module["type"] else module["type"]


def _count(name: str, value: Any, file: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise invalid(name, value, file)
    return value


def _read_general(settings: dict[str, Any], pooling: Pooling) -> None:
    KEYS[GENERAL].check(settings, GENERAL)
    pooling.dimensions = _count("truncate_dim", settings.get("truncate_dim"), GENERAL)
    prompts = (settings.get("prompts") or {}).items()
    pooling.prompts |= {name: prompt for name, prompt in prompts if isinstance(prompt, str)}
    if name := settings.get("default_prompt_name"):
        if name not in pooling.prompts:
            raise invalid("default_prompt_name", name, GENERAL)
        pooling.prompt = pooling.prompts[name]


def _transformer_settings(folder: Path) -> dict[str, Any]:
    """Early releases named the file after the model's family."""
    files = [folder / TRANSFORMER, *sorted(folder.glob("sentence_*_config.json"))]
    return next(filter(None, map(read_json, files)), {})


def _read_transformer(settings: dict[str, Any], pooling: Pooling) -> None:
    KEYS["Transformer"].check(settings, TRANSFORMER)
    loading = {name: value for key in _LOADING for name, value in (settings.get(key) or {}).items()}
    processing = {
        f"{part}.{name}": value
        for part in ("common", "text", "chat_template")
        for name, value in ((settings.get("processing_kwargs") or {}).get(part) or {}).items()
        if (name, value) not in (("padding", True), ("truncation", True), ("truncation", "longest_first"))
    }
    limits = processing.pop("text.max_length", None), loading.pop("model_max_length", None)
    limit = limits[0] or limits[1] or settings.get("max_seq_length")
    pooling.limit = _count("max_seq_length", limit, TRANSFORMER) or pooling.limit
    pooling.lowercase = bool(settings.get("do_lower_case"))
    add_generation_prompt = bool(processing.pop("chat_template.add_generation_prompt", False))
    for name in [*processing, *loading.keys() - _HARMLESS_IN_LOADING]:
        raise unsupported(name, TRANSFORMER)

    modalities = settings.get("modality_config") or {}
    if used := modalities.get("message") or modalities.get("text"):
        if (used["method"], used["method_output_name"]) != ("forward", "last_hidden_state"):
            raise unsupported("modality_config", TRANSFORMER)
        if "message" in modalities:
            as_parts = {"structured": True, "flat": False}.get(used.get("format"))
            pooling.messages = Messages(as_parts, add_generation_prompt)


def _read_module(folder: Path, module: dict[str, Any], pooling: Pooling) -> None:
    kind, path = _kind(module), module["path"]
    if kind not in ("Pooling", "Dense", "Normalize", "Dropout") or (kind == "Pooling") == bool(pooling.modes):
        raise InvalidModelFile(
            f"The module {kind[:80]!r} in {MODULES} is not supported there. A Transformer and a Pooling may be "
            "followed by Dense, Normalize and Dropout modules."
        )
    if not re.fullmatch(r"\w[\w-]*", path):
        raise invalid("path", path, MODULES)
    file = f"{path}/config.json"
    for needed in {"Pooling": [file], "Dense": [file, f"{path}/model.safetensors"]}.get(kind, []):
        if not (folder / needed).exists():
            raise InvalidModelFile(f"{MODULES} needs {needed}, which is not there. Include its subfolders.")
    settings = read_json(folder / file)
    KEYS[kind].check(settings, file)

    if kind == "Pooling":
        flagged = [mode for mode, (flag, _) in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
        modes = settings.get("pooling_mode") or flagged or "mean"
        pooling.modes = [modes] if isinstance(modes, str) else modes
        if not _MODES.keys() >= set(pooling.modes) or len(pooling.modes) > len(_MODES):
            raise invalid("pooling_mode", modes, file)
        pooling.pools_prompt = bool(settings.get("include_prompt", True))
    elif kind == "Dense":
        pooling.layers += [_normalized] * pooling.normalizes + [_dense(folder / path, settings, file)]
        pooling.normalizes = False
    elif kind == "Normalize":
        pooling.normalizes = True


def _dense(folder: Path, settings: dict[str, Any], file: str) -> Layer:
    module, _, name = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not module.startswith("torch.") or name not in _ACTIVATIONS:
        raise unsupported("activation_function", file, f"These are: {', '.join(_ACTIVATIONS)}.")
    activation = getattr(torch.nn, name)()
    refuse_pointer(folder / "model.safetensors")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    saved = {key: tensor.float().numpy().copy() for key, tensor in tensors.items()}
    if not all(np.isfinite(values).all() for values in saved.values()):
        raise InvalidModelFile(f"{folder.name}/model.safetensors holds NaN or Inf.")
    weight, bias, residual = saved["linear.weight"], saved.get("linear.bias", 0), saved.get("residual.weight")
    adds_input = settings.get("use_residual")

    def dense(vector: np.ndarray) -> np.ndarray:
        output = activation(torch.from_numpy(weight @ vector + bias)).numpy()
        return output + (vector if residual is None else residual @ vector) if adds_input else output

    return dense


def _normalized(vector: np.ndarray) -> np.ndarray:
    return vector / np.maximum(np.linalg.norm(vector), np.float32(1e-12))
