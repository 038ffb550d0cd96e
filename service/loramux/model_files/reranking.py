"""What a cross-encoder's sentence-transformers files add to its classifier."""

from dataclasses import dataclass
from pathlib import Path

from loramux.errors import InvalidModelFile
from loramux.model_files.keys import Keys, invalid, unsupported
from loramux.model_files.pooling import GENERAL, KEYS, MODULES, TRANSFORMER
from loramux.model_files.reading import read_json

_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "logits"}}
_TRANSFORMER_KEYS = Keys(
    harmless=KEYS["Transformer"].harmless,
    refused=dict.fromkeys(KEYS["Transformer"].known - set(KEYS["Transformer"].harmless))
    | {
        "transformer_task": "sequence-classification",
        "module_output_name": "scores",
        "modality_config": _PLAIN_TEXT,
        "do_lower_case": False,
    },
)


@dataclass(frozen=True)
class Reranking:
    prompt: str = ""  # goes before the query
    refusal: str | None = None  # why its scores would not be `CrossEncoder`'s. It still classifies.


def read_reranking(folder: Path) -> Reranking | None:
    """None if the folder has no `CrossEncoder`'s files."""
    try:
        settings = read_json(folder / GENERAL)
        if settings.get("model_type") != "CrossEncoder":
            return None
        if len(read_json(folder / MODULES, list)) > 1:
            raise unsupported("modules", MODULES, "A cross-encoder may have only a Transformer.")
        _TRANSFORMER_KEYS.check(read_json(folder / TRANSFORMER), TRANSFORMER)
        name, prompts = settings.get("default_prompt_name"), settings.get("prompts")
        prompt = prompts.get(name) if isinstance(name, str) and isinstance(prompts, dict) else None
        if name and not isinstance(prompt, str):
            raise invalid("default_prompt_name", name, GENERAL)
        return Reranking(prompt or "")
    except InvalidModelFile as reason:
        return Reranking(refusal=str(reason))
