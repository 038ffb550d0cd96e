"""generation_config.json: the defaults of a request that writes text."""

from collections.abc import Callable, Mapping
from typing import Any

from loramux.model_files.keys import Keys, invalid, refuse
from loramux.parameters import MAX_NGRAM, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS

FILE = "generation_config.json"

Settings = Mapping[str, Any]


def _number(low: float, high: float, kinds: tuple[type, ...] = (int, float)) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds and low <= value <= high


_count = _number(0, 1 << 40, (int,))


def _ids(value: Any) -> bool:
    return isinstance(value, list) and all(map(_count, value))


def _stops(value: Any) -> bool:
    stops = value if isinstance(value, list) else [value]
    fit = (isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    return len(stops) <= MAX_STOP_STRINGS and all(fit)


_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("max_length", "max_new_tokens", "min_length", "min_new_tokens", "num_beams"), _count),
    **dict.fromkeys(("bos_token_id", "decoder_start_token_id", "forced_bos_token_id"), _count),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), _ids),
    **dict.fromkeys(("eos_token_id", "forced_eos_token_id"), lambda value: _count(value) or _ids(value)),
    **dict.fromkeys(("do_sample", "force_bos_token_to_be_generated"), lambda value: type(value) is bool),
    "bad_words_ids": lambda value: isinstance(value, list) and all(word and _ids(word) for word in value),
    "stop_strings": _stops,
    "temperature": _number(0, 1000),
    "top_k": _number(-1, 1 << 40, (int,)),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(0.01, 100),
    "no_repeat_ngram_size": _number(0, MAX_NGRAM, (int,)),
    "length_penalty": _number(-10, 10),
    "early_stopping": lambda value: value in (True, False, "never"),
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
_REFUSED_IN_BEAMS = {"num_beam_groups": 1, "diversity_penalty": 0, "renormalize_logits": False}
_REFUSED = {
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": None,
    "sequence_bias": None, "token_healing": False, "guidance_scale": 1, "watermarking_config": None,
    "penalty_alpha": 0, "dola_layers": None, "constraints": None, "force_words_ids": None,
}  # fmt: skip
KEYS = Keys(
    honoured=_VALID,
    harmless={
        # How the same tokens are computed:
        "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
        "continuous_batching_config", "low_memory", "prefill_chunk_size", "pad_token_id", "remove_invalid_values",
        # Speculative decoding:
        "use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "speculation_type",
        "assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind",
        "assistant_early_exit", "assistant_lookbehind", "assistant_ensemble_weight",
        # What is returned, and by when, which only a request decides:
        "num_return_sequences", "max_time", "output_attentions", "output_hidden_states", "output_scores",
        "output_logits", "return_dict_in_generate",
        "transformers_version", "_from_model_config", "_commit_hash",
    },
    refused=_REFUSED | _REFUSED_IN_SAMPLING | _REFUSED_IN_BEAMS,
)  # fmt: skip
_SAME_LIMITS = ({"max_length", "max_new_tokens"}, {"min_length", "min_new_tokens"})


def read_settings(saved: Settings, file: str = FILE) -> dict[str, Any]:
    """The keys that matter. Null is the same as absent. A refused key stays, for `check_supported`."""
    settings = {
        name: value
        for name, value in saved.items()
        if value is not None and (name in KEYS.honoured or name in KEYS.refused)
    }
    for name in settings.keys() & _VALID.keys():
        if not _VALID[name](settings[name]):
            raise invalid(name, settings[name], file)
    if settings.pop("force_bos_token_to_be_generated", False) and "bos_token_id" in settings:
        settings["forced_bos_token_id"] = settings["bos_token_id"]
    return settings


def overlay(below: Settings, above: Settings) -> dict[str, Any]:
    """A limit that has two names hides both."""
    hidden = {name for names in _SAME_LIMITS if names & above.keys() for name in names}
    return {**{name: value for name, value in below.items() if name not in hidden}, **above}


def check_supported(settings: Settings, samples: bool, beams: bool) -> None:
    file = f"the model's {FILE}"
    refuse(_REFUSED, settings, file)
    if samples:
        refuse(_REFUSED_IN_SAMPLING, settings, file, "It has no effect on greedy decoding.")
    if beams:
        refuse(_REFUSED_IN_BEAMS, settings, file, "It has no effect with `num_beams` at 1.")


def as_list(value: Any) -> list[Any]:
    """For a key that takes one value or several."""
    return value if isinstance(value, list) else [] if value is None else [value]
