"""tokenizer_config.json, and the `Vocabulary` of a tokenizer that transformers has loaded."""

import re
from collections.abc import Collection
from typing import Any

import transformers
from tokenizers import Tokenizer

from loramux.model_files.keys import Keys
from loramux.text.languages import Languages
from loramux.text.templates import ChatTemplate
from loramux.text.vocabulary import Vocabulary

KEYS = Keys(
    honoured={
        # transformers builds these into the tokenizer, and any other key that ends in `_token`:
        "tokenizer_class", "add_bos_token", "add_eos_token", "add_prefix_space", "added_tokens_decoder",
        "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens", "bos_token",
        "cls_token", "eos_token", "mask_token", "pad_token", "sep_token", "unk_token", "do_lower_case",
        "extra_ids", "fix_mistral_regex", "keep_accents", "legacy", "split_by_punct", "strip_accents",
        "tokenize_chinese_chars", "trim_offsets", "unk_id", "use_default_system_prompt",
        "legacy_behaviour",
        # `vocabulary_of` reads these:
        "chat_template", "chat_control_tokens", "sanitize_control_tokens", "max_len", "model_max_length",
        "model_input_names", "response_template", "split_special_tokens", "truncation_side",
        "src_lang", "tgt_lang", "source_lang", "target_lang",
    },
    harmless={
        # The reference runs one text at a time, and the pipelines that write text never tidy its spaces.
        "padding_side", "errors", "clean_up_tokenization_spaces",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        "response_schema", "processor_class", "verbose",
        # Loading sets these itself, whatever the file says.
        "backend", "files_loaded", "is_local", "local_files_only", "name_or_path", "tokenizer", "tokenizer_file",
        "vocab_file", "merges_file", "source_spm", "target_spm", "target_vocab_file", "post_processor",
        "tokenizer_padding", "tokenizer_truncation",
        "_json_padding", "_json_truncation", "_spm_precompiled_charsmap", "_commit_hash",
        # Like the base's, an adapter's tokenizer is loaded without its own code.
        "auto_map",
    },
    # These name other files. A base may have them, since transformers reads its whole folder.
    refused=dict.fromkeys(("fast_tokenizer_files", "gguf_file", "init_inputs", "merges", "tokenizer_object", "vocab"))
    | {"sp_model_kwargs": None, "separate_vocabs": False},  # Marian's
)  # fmt: skip


def vocabulary_of(loaded: Any, end_ids: Collection[int], chat_template: ChatTemplate | None) -> Vocabulary:
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(loaded.split_special_tokens)
    control_tokens: Collection[str] = ()
    if getattr(loaded, "sanitize_control_tokens", False):
        control_tokens = {
            *loaded.all_special_tokens,
            *(loaded.chat_control_tokens or loaded.get_added_vocab()),
        }
    return Vocabulary(
        tokenizer,
        {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        frozenset(end_ids),
        chat_template,
        max_length=int(loaded.model_max_length),
        cuts_left=loaded.truncation_side == "left",
        has_type_ids="token_type_ids" in loaded.model_input_names,
        control_tokens=frozenset(control_tokens),
        languages=_languages(loaded),
        response_template=getattr(loaded, "response_template", None),
    )


def _languages(loaded: Any) -> Languages | None:
    if not hasattr(loaded, "set_src_lang_special_tokens"):
        return None
    framed_id = loaded.convert_tokens_to_ids(loaded.src_lang)
    added = {*loaded.get_added_vocab(), *getattr(loaded, "lang_code_to_id", ())}
    codes = {
        code: loaded.convert_tokens_to_ids(code) for code in sorted(added) if re.fullmatch(r"\w+_\w+", code)
    }
    place: Any = "start" if isinstance(loaded, transformers.MBartTokenizer) else "first"
    # Without a saved `src_lang`, transformers assumes English.
    return Languages(place, codes, loaded.init_kwargs.get("src_lang"), loaded.tgt_lang, framed_id)
