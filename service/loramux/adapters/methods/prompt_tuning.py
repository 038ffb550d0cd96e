"""Prompt tuning: trained embeddings that go before the text's own."""

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.adapters.draft import NO_LAYER, Draft
from loramux.errors import InvalidAdapter

SHAPE_SETTINGS = {
    "num_virtual_tokens",
    "token_dim",
    "num_transformer_submodules",
    "num_attention_heads",
    "num_layers",
}
SETTINGS = SHAPE_SETTINGS | {
    "prompt_tuning_init",
    "prompt_tuning_init_text",
    "tokenizer_name_or_path",
    "tokenizer_kwargs",
}


def read(draft: Draft) -> None:
    if not draft.base.takes_prompt:
        raise InvalidAdapter(f"Prompt tuning is not served on {draft.base.name}.")
    width = draft.base.backbone[draft.base.embeddings[0]].outputs
    tokens = virtual_tokens(draft)
    # For an encoder-decoder PEFT saves a second set, for the decoder, which it leaves out when it generates.
    draft.prompt = draft.take(NO_LAYER, "prompt_embeddings", submodules(draft) * tokens, width)[:tokens]


def submodules(draft: Draft) -> int:
    return int(draft.config.number("num_transformer_submodules", 2)) if draft.base.encoder_decoder else 1


def virtual_tokens(draft: Draft) -> int:
    if draft.base.encoder_decoder and LANGUAGE_MODEL not in draft.heads:
        raise InvalidAdapter(
            "On an encoder-decoder, prompt and prefix tuning are served for generation only."
        )
    count = int(draft.config.number("num_virtual_tokens", 0))
    if not 0 < count < draft.base.window - 2:
        raise InvalidAdapter(
            f"`num_virtual_tokens` is {count}; it must be positive and leave room for text in the window of "
            f"{draft.base.window} tokens."
        )
    return count
