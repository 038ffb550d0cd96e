"""sentence-transformers files of a base and of an adapter, against `SentenceTransformer.encode`."""

import json
import shutil

import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from loramux import uploads
from loramux.errors import InvalidAdapter, InvalidInput
from tests.support.engines import LocalEngine
from tests.support.models import usual_targets

TASK = "feature-extraction"
TEXTS = ["The Man went to the STORE", "once upon a time there was a cat and they were happy " * 3]


def saved_model(base, folder, parts, adapted, transformer=None, **options):
    torch.manual_seed(0)
    first = modules.Transformer(str(base), **transformer or {})
    model = SentenceTransformer(modules=[first, *parts()], device="cpu", **options)
    if adapted:
        model.add_adapter(peft.LoraConfig(r=4, target_modules=usual_targets(base), init_lora_weights=False))
    model.save(str(folder), create_model_card=False)
    return folder


def cls():
    return [modules.Pooling(64, "cls")]


def layered():
    return [
        modules.Pooling(64, ["mean", "max"]),
        modules.Dropout(),
        modules.Normalize(),
        modules.Dense(128, 32, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(32, 32, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]


def without_prompt():
    return [modules.Pooling(64, ["cls", "weightedmean"], include_prompt=False)]


def last():
    return [modules.Pooling(64, "lasttoken")]


PROMPTED = {"prompts": {"query": "one two "}, "default_prompt_name": "query"}
REPLY = {"max_seq_length": 50, "processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
CASES = {
    "cls": ("bert", cls, {"transformer": {"max_seq_length": 12}}),
    "layers and truncate_dim": ("bert", layered, {"truncate_dim": 20, **PROMPTED}),
    "the prompt left out": ("roberta", without_prompt, PROMPTED),
    "chat template": ("llama", last, {}),
    "chat template, cut": ("llama", last, {"transformer": REPLY, **PROMPTED}),
}


@pytest.mark.parametrize("adapted", [True, False], ids=["adapter", "base"])
@pytest.mark.parametrize("case", CASES)
def test_vectors_equal_encodes(engines, bases, tmp_path, case, adapted):
    family, parts, options = CASES[case]
    folder = saved_model(bases(family), tmp_path / "saved", parts, adapted, **options)
    reference = SentenceTransformer(str(folder), device="cpu")
    engine, digest = engines(family) if adapted else LocalEngine(folder), None
    if adapted:
        uploads.unpack(
            tmp_path / shutil.make_archive(tmp_path / "sent", "zip", folder), tmp_path / "files", 1 << 30
        )
        digest = engine.upload(tmp_path / "files")
    for normalize in (None, True):
        vectors = engine.start(TASK, *TEXTS, digest=digest, truncate=True, normalize=normalize).done().results
        for text, vector in zip(TEXTS, vectors, strict=True):
            expected = reference.encode(text, normalize_embeddings=bool(normalize))
            assert vector == pytest.approx(expected.tolist(), abs=1e-4)
    if not adapted:
        engine.close()


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def embedder(bases, tmp_path_factory):
    return saved_model(bases("roberta"), tmp_path_factory.mktemp("embedder"), cls, adapted=True)


def test_lowercasing_leaves_special_tokens_alone(engines, embedder, tmp_path):
    folder, engine = shutil.copytree(embedder, tmp_path / "copy"), engines("roberta")
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    text = "The <S> MAN </s>"
    expected = SentenceTransformer(str(folder), device="cpu").encode(text).tolist()
    assert engine.ask(TASK, text, digest=engine.upload(folder)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "`transformer_task`"),
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, "`is_decoder`"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "add_special",
        ),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "`model_type`"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "`default_prompt_name`"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "`pooling_mode`"),
        ("1_Pooling/config.json", None, "needs 1_Pooling/config.json"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(engines, embedder, tmp_path, file, changes, cause):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    edit(folder / file, **changes) if changes else (folder / file).unlink()
    with pytest.raises(InvalidAdapter, match=cause):
        engines("roberta").upload(folder)


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2"])
def test_token_ids_must_be_recognisably_the_models(engines, family):
    engine, text = engines(family), TEXTS[1].strip() + " hello world , this is a test"
    vocabulary = engine.base.blueprint.vocabulary
    own = vocabulary.frame(vocabulary.encode(text).ids).ids
    assert engine.ask(TASK, own) == engine.ask(TASK, text)
    letters = [vocabulary.tokenizer.token_to_id(letter) for letter in "the"]
    for foreign in ([9906, 1917], [40, 41, 42], own[:1] + letters * 20):
        with pytest.raises(InvalidInput, match="check_embedding_ctx_length=False"):
            engine.ask(TASK, foreign)


@pytest.mark.parametrize("case", ["layers and truncate_dim", "the prompt left out", "chat template"])
def test_a_named_prompt_and_dimensions_equal_encodes(bases, tmp_path, case):
    family, parts, options = CASES[case]
    prompts = {"prompts": {"query": "one two ", "title": "three "}}
    folder = saved_model(bases(family), tmp_path, parts, False, **options | prompts)
    reference = SentenceTransformer(str(folder), device="cpu")
    with LocalEngine(folder) as engine:
        for name, dimensions in (("title", 30), ("document", None), ("query", 5)):
            vector = engine.ask(TASK, TEXTS[0], prompt_name=name, dimensions=dimensions)
            expected = reference.encode(TEXTS[0], prompt_name=name, truncate_dim=dimensions)
            assert vector == pytest.approx(expected.tolist(), abs=1e-4)
