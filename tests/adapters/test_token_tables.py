"""Token tables and output layers, in the ways that PEFT saves them, against PEFT loading the same folder."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from loramux.errors import InvalidAdapter
from tests.support.adapter_files import edit_config
from tests.support.engines import LocalEngine
from tests.support.models import fresh_model, make_adapter, trained_model, usual_targets
from tests.support.parity import Case, tasks_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SOME, OTHERS = list(range(100)), list(range(50, 150))
NEW = -1  # stands for the added token's id


def rows(indices=None, **by_layer):
    return {"trainable_token_indices": indices or by_layer}


def whole(*modules):
    return {"modules_to_save": list(modules)}


# The family, PEFT's settings, whether a token is added, and `save_embedding_layers`.
# Of these families, only llama's output layer is not tied.
CASES = {
    "output rows, decoder": ("gpt2", rows(lm_head=SOME), False, False),
    "output rows, masked": ("bert", rows(decoder=SOME), False, False),
    "output rows, encoder-decoder": ("t5", rows(lm_head=SOME), False, False),
    "other rows in each, decoder": ("gpt2", rows(wte=SOME, lm_head=OTHERS), False, False),
    "other rows in each, masked": ("bert", rows(word_embeddings=SOME, decoder=OTHERS), False, True),
    "other rows in each, encoder-decoder": ("bart", rows(shared=SOME, lm_head=OTHERS), False, False),
    "the same rows, trained apart": ("bert", rows(word_embeddings=SOME, decoder=SOME), False, False),
    "the same rows, tied": ("gpt2", rows(wte=SOME, lm_head=SOME), False, False),
    "rows of both stacks": ("t5", rows(embed_tokens=SOME), False, False),
    "rows of the encoder": ("bart", rows(**{"encoder.embed_tokens": SOME}), False, False),
    "rows beside a copy": ("gpt2", rows(lm_head=SOME) | whole("wte"), False, False),
    "rows under LoRA": ("bert", rows([*SOME, NEW]) | {"target_modules": ["decoder"]}, True, True),
    "rows of positions": ("bert", rows(position_embeddings=[1, 2]), False, False),
    **{
        f"a new row, {family}": (family, rows([NEW]), True, False)
        for family in ("gpt2", "llama", "bert", "t5", "bart")
    },
    "a new row with its tables": ("gpt2", rows(wte=[NEW]), True, "auto"),
    "shared and output": ("t5", whole("shared", "lm_head"), True, "auto"),
    "stacks and output": ("t5", whole("embed_tokens", "lm_head"), True, False),
    "resized only": ("bart", {}, True, "auto"),
}


def with_id(value, id):
    if isinstance(value, dict):
        return {key: with_id(each, id) for key, each in value.items()}
    return [id if each == NEW else each for each in value] if isinstance(value, list) else value


def save(base, task, folder, settings, added, tables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"] * added)
    config = peft.LoraConfig(
        **{"target_modules": usual_targets(base)} | with_id(settings, len(tokenizer) - 1)
    )
    # With its tables saved, new rows start at random, so that they cannot be guessed.
    resize = added and (lambda model: model.resize_token_embeddings(len(tokenizer), mean_resizing=not tables))
    trained_model(base, task, config=config, prepare=resize).save_pretrained(
        folder, save_embedding_layers=tables
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def served(engine, task, digest, text):
    """Some tokens, and their log probabilities."""
    if task == "fill-mask":
        found = engine.ask(task, text, digest=digest, top_k=100)[0]
        return [each["token"] for each in found], torch.tensor([each["score"] for each in found]).log()
    tokens = engine.ask(task, text, digest=digest, max_new_tokens=4)[0].tokens
    return [token.id for token in tokens], torch.tensor([token.logprob for token in tokens])


@torch.no_grad()
def reference(base, task, folder, text, tokens, resized):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), fresh_model(base, task)
    if resized:
        model.resize_token_embeddings(len(tokenizer))
    model, ids = peft.PeftModel.from_pretrained(model, folder).eval(), tokenizer(text).input_ids
    if task == "fill-mask":
        return (
            model(torch.tensor([ids])).logits[0, ids.index(tokenizer.mask_token_id)].log_softmax(-1)[tokens]
        )
    inputs = {"input_ids": torch.tensor([ids + tokens[:-1]])}
    if model.config.is_encoder_decoder:
        written = [model.config.decoder_start_token_id, *tokens[:-1]]
        inputs = {"input_ids": torch.tensor([ids]), "decoder_input_ids": torch.tensor([written])}
    return model(**inputs).logits[0, -len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]


def check(engine, task, folder, settings, added, tables):
    tokenizer = save(engine.model, task, folder, settings, added, tables)
    text = f"the man <tool> went to the {tokenizer.mask_token if task == 'fill-mask' else 'shop'}"
    digest = engine.upload(folder)
    tokens, logprobs = served(engine, task, digest, text)
    for loaded in (folder, engine.stored(digest)):
        expected = reference(engine.model, task, loaded, text, tokens, added)
        assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_as_in_peft(engines, tmp_path, case):
    family, *options = CASES[case]
    check(engines(family), tasks_of(family)[0], tmp_path, *options)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_classifiers_rows_stay_in_the_table_that_it_does_not_run(engines, tmp_path, family):
    engine = engines(family)
    config = peft.LoraConfig(target_modules=usual_targets(engine.model), **rows(SOME))
    Case(engine, "text-classification", make_adapter(engine.model, tmp_path, config=config)).check()


@pytest.mark.parametrize(
    ("settings", "tables"), [(whole("shared", "lm_head"), "auto"), (whole("embed_tokens", "lm_head"), False)]
)
def test_a_table_that_gets_shorter_when_a_token_is_added(bases, tmp_path, settings, tables):
    """As T5's does, which has more rows than its tokenizer has tokens."""
    model = fresh_model(base := shutil.copytree(bases("t5"), tmp_path / "base"), "translation")
    model.resize_token_embeddings(model.config.vocab_size + 28, mean_resizing=False)
    model.save_pretrained(base)
    with LocalEngine(base) as engine:
        check(engine, "text-generation", tmp_path / "adapter", settings, True, tables)


def test_tied_layers_share_one_table_and_only_guessed_rows_get_a_notice(engines, tmp_path):
    for family, notices in {"gpt2": 0, "llama": 1}.items():
        engine = engines(family)
        save(engine.model, "text-generation", tmp_path / family, rows([NEW]), True, False)
        spec = engine.load(engine.upload(tmp_path / family)).spec
        assert ["rows of lm_head" in notice for notice in engine.report.notices] == [True] * notices
        assert spec.nbytes // (spec.traits.embedding_rows * 64 * 4) == 1 + notices


@pytest.mark.parametrize("indices", [[10**12], [-1], ["a"], {"absent": [1]}, None, [1, 2]])
def test_rows_that_the_config_misplaces_are_refused(engines, tmp_path, indices):
    engine = engines("gpt2")
    save(engine.model, "text-generation", tmp_path, rows([1]), False, False)
    edit_config(tmp_path, trainable_token_indices=indices)
    with pytest.raises(InvalidAdapter, match="trainable_token"):
        engine.upload(tmp_path)


def test_an_output_layer_that_is_not_tied_though_the_config_says_so(bases, tmp_path):
    """As FLAN-T5's."""
    file = shutil.copytree(bases("t5"), tmp_path / "base") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | {"lm_head.weight": weights["shared.weight"].roll(1, 1)}, file)
    with LocalEngine(file.parent) as engine:
        check(engine, "text-generation", tmp_path / "rows", rows(SOME), False, False)
        check(engine, "text-generation", tmp_path / "saved", rows([NEW]), True, True)
        save(engine.model, "text-generation", tmp_path / "unsaved", rows([NEW]), True, False)
        with pytest.raises(InvalidAdapter, match="save_embedding_layers=True"):
            engine.upload(tmp_path / "unsaved")
