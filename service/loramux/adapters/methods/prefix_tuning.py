"""Prefix tuning: trained keys and values that go before the text's own, in every layer."""

from loramux.adapters.draft import NO_LAYER, Draft
from loramux.adapters.methods import prompt_tuning
from loramux.errors import InvalidAdapter

# PEFT saves the projection's output, so the projection's settings no longer matter.
SETTINGS = prompt_tuning.SHAPE_SETTINGS | {"encoder_hidden_size", "prefix_projection", "init_weights"}


def read(draft: Draft) -> None:
    if draft.base.kv_shape is None:
        raise InvalidAdapter(f"Prefix tuning is not served on {draft.base.name}.")
    layers, heads, size = draft.base.kv_shape
    tokens = prompt_tuning.virtual_tokens(draft)
    prefix = draft.take(NO_LAYER, "prompt_embeddings", tokens, layers * 2 * heads * size)
    draft.prefix = prefix.view(tokens, layers, 2, heads, size).permute(1, 2, 0, 3, 4)
    if prompt_tuning.submodules(draft) == 2:
        # PEFT repeats the list of layers, deals each decoder layer two of them, and uses the first.
        draft.prefix = draft.prefix[[2 * layer % layers for layer in range(layers)]]
