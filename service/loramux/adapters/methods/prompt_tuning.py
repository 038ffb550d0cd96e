"""Prompt tuning: trained embeddings that go before the text's own."""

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
    width = draft.base.trunk[draft.base.embeddings[0]].outputs
    draft.prompt = draft.take(NO_LAYER, "prompt_embeddings", virtual_tokens(draft), width)


def virtual_tokens(draft: Draft) -> int:
    count = int(draft.config.number("num_virtual_tokens", 0))
    if not 0 < count < draft.base.window - 2:
        raise InvalidAdapter(
            f"`num_virtual_tokens` is {count}; it must be positive and leave room for text in the window of "
            f"{draft.base.window} tokens."
        )
    return count
