"""How a checkpoint's rows become one vector, as its sentence-transformers files say."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from loramux.saved_json import read_saved_json

logger = logging.getLogger(__name__)

# Each takes [tokens, hidden]. They are joined in this order when the files name several by flags.
_MODES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "cls": ("cls_token", lambda rows: rows[0]),
    "max": ("max_tokens", lambda rows: rows.max(0)),
    "mean": ("mean_tokens", lambda rows: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows: rows.sum(0) / len(rows) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1))),
    "lasttoken": ("lasttoken", lambda rows: rows[-1]),
}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"Tanh": np.tanh, "Identity": lambda x: x}


@dataclass
class Pooling:
    modes: list[str]
    limit: int = 1 << 30  # tokens that the model was trained to embed
    prompt: str = ""  # goes before every text
    lowercase: bool = False
    layers: list[Callable[[np.ndarray], np.ndarray]] = field(default_factory=list)
    normalize: bool = False

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Before normalization."""
        vector = np.concatenate([_MODES[mode][1](rows) for mode in self.modes])
        for layer in self.layers:
            vector = layer(vector)
        return vector


def read_pooling(folder: Path, causal: bool, tokenizer_limit: int) -> Pooling | None:
    """None if the files ask for something that is not done here."""
    if not (folder / "modules.json").exists():
        return Pooling(["lasttoken" if causal else "mean"])
    try:
        return _read(folder, tokenizer_limit)
    except (KeyError, OSError, ValueError) as error:
        logger.warning("feature-extraction is not served: its sentence-transformers files need %s.", error)
        return None


def _read(folder: Path, tokenizer_limit: int) -> Pooling:
    own, general = (
        read_saved_json(folder / "sentence_bert_config.json"),
        read_saved_json(folder / "config_sentence_transformers.json"),
    )
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    pooling = Pooling(
        [], own.get("max_seq_length") or tokenizer_limit, prompt, own.get("do_lower_case", False)
    )
    for module in read_saved_json(folder / "modules.json")[1:]:
        kind, config = (
            module["type"].rpartition(".")[2],
            read_saved_json(folder / module["path"] / "config.json"),
        )
        if kind == "Pooling" and (config.get("include_prompt", True) or not prompt):
            flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
            modes = config.get("pooling_mode") or flagged or "mean"
            pooling.modes = [modes] if isinstance(modes, str) else modes
        elif kind == "Dense" and not pooling.normalize and not config.get("use_residual"):
            pooling.layers.append(_dense(folder / module["path"], config))
        elif kind == "Normalize":
            pooling.normalize = True
        else:
            raise ValueError(f"a module {kind} with these settings")
    if not pooling.modes or not _MODES.keys() >= set(pooling.modes):
        raise ValueError(f"the pooling modes {pooling.modes}")
    return pooling


def _dense(folder: Path, config: dict[str, Any]) -> Callable[[np.ndarray], np.ndarray]:
    activation = _ACTIVATIONS[config["activation_function"].rpartition(".")[2]]
    saved = {
        name: x.float().numpy()
        for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    weight, bias = saved["linear.weight"].copy(), saved.get("linear.bias", np.zeros(())).copy()
    return lambda vector: activation(weight @ vector + bias)
