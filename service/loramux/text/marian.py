"""Marian's tokenizer, which the tokenizers library cannot run: SentencePiece cuts a text, and a table gives ids."""

from dataclasses import dataclass, field
from typing import Any

from tokenizers import Encoding, Tokenizer, decoders, models, processors

from loramux.text.languages import Languages
from loramux.text.vocabulary import Vocabulary


@dataclass
class MarianVocabulary(Vocabulary):
    """Its `tokenizer` is only the table."""

    loaded: Any = field(default=None, compare=False)  # transformers'

    def _encode(self, text: str) -> Encoding:
        return self.tokenizer.encode(
            self.loaded.tokenize(text), is_pretokenized=True, add_special_tokens=False
        )


def marian_vocabulary(loaded: Any, end_ids: frozenset[int]) -> MarianVocabulary:
    table = loaded.get_vocab()
    tokenizer = Tokenizer(models.WordLevel(table, unk_token=loaded.unk_token))
    tokenizer.add_special_tokens(loaded.all_special_tokens)
    end = loaded.eos_token
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, table[end])])
    tokenizer.decoder = decoders.Metaspace()
    codes = {code[2:-2]: table[code] for code in loaded.supported_language_codes}
    return MarianVocabulary(
        tokenizer,
        {role: token for role, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        end_ids,
        max_length=int(loaded.model_max_length),
        cuts_left=loaded.truncation_side == "left",
        has_type_ids=False,
        languages=Languages("source", codes, loaded.source_lang, loaded.target_lang),
        loaded=loaded,
    )
