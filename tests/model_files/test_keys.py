"""Fails when an upgrade makes a library read a key that is not yet honoured, known to be harmless, or refused."""

import inspect
import re

import pytest
import transformers as tf
from transformers.models.auto import tokenization_auto

from loramux.model_files import generation, pooling, tokenizer
from tests.support.models import FAMILIES


def parameters(function):
    named = inspect.signature(function).parameters.values()
    return {each.name for each in named if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)} - {
        "self"
    }


def looked_up(dictionaries, *functions):
    """The keys that these functions look for in the dictionaries with these names."""
    source = "".join(map(inspect.getsource, functions))
    lookups = (
        rf'\b(?:{dictionaries})(?:\.pop\(|\.get\(|\[)\s*"(\w+)"|"(\w+)" (?:not )?in (?:{dictionaries})\b'
    )
    return {first or second for first, second in re.findall(lookups, source)}


def generation_keys():
    return vars(tf.GenerationConfig()).keys() | looked_up("kwargs", tf.GenerationConfig.__init__)


def tokenizer_keys():
    names = {tokenization_auto.TOKENIZER_MAPPING_NAMES.get(family) for family in FAMILIES}
    classes = {getattr(tf, name) for name in names - {None, "MistralCommonBackend"}}
    classes |= {tf.PreTrainedTokenizerBase, tf.TokenizersBackend, tf.LlamaTokenizer}
    classes |= {tf.MBartTokenizer, tf.MBart50Tokenizer, tf.NllbTokenizer}
    keys = set(tf.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    for each in classes:
        keys |= parameters(each.__init__)
        keys |= looked_up("kwargs|local_kwargs", each.__init__, each.convert_to_native_format)
    keys |= parameters(tf.MarianTokenizer.__init__)
    loading = tf.PreTrainedTokenizerBase._from_pretrained, tf.PreTrainedTokenizerBase.from_pretrained
    return keys | looked_up("init_kwargs|tokenizer_config", *loading, tf.AutoTokenizer.from_pretrained)


def sentence_keys():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    owners = [owner for owner in SentenceTransformer.__mro__ if owner.__module__.startswith("sentence_")]
    general = looked_up("model_config|config_sentence_transformers", *owners) | {"model_type"}
    kinds = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
    by_kind = {kind: getattr(modules, kind) for kind in kinds}
    return {pooling.GENERAL: general, pooling.MODULES: looked_up("module_config", *owners)} | {
        kind: parameters(module.__init__) | {*module.config_keys, *module.config_key_renames}
        for kind, module in by_kind.items()
    }


def test_every_generation_key_is_known():
    read = generation_keys()
    assert {"top_k", "suppress_tokens"} <= read
    assert read - generation.KEYS.known == set()


def test_every_tokenizer_key_is_known():
    read = tokenizer_keys()
    assert {"add_prefix_space", "truncation_side", "fast_tokenizer_files"} <= read
    assert read - tokenizer.KEYS.known == set()


def test_every_sentence_transformers_key_is_known():
    read = sentence_keys()
    assert "truncate_dim" in read[pooling.GENERAL]
    assert {name: keys - pooling.KEYS[name].known for name, keys in read.items()} == {
        name: set() for name in read
    }


@pytest.mark.parametrize("keys", [generation.KEYS, tokenizer.KEYS, *pooling.KEYS.values()])
def test_a_key_is_of_one_kind(keys):
    assert len(keys.known) == len(keys.honoured) + len(keys.harmless) + len(keys.refused)
