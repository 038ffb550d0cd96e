"""An adapter's own tokenizer files, against `AutoTokenizer` on the same folder."""

import json
import random
import shutil

import pytest
import transformers as tf

from loramux.errors import InvalidAdapter, InvalidInput
from loramux.parameters import Chat, Message, TextPair
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.reference import Reference

TASK = "text-classification"
CLASSES = {"gpt2": tf.GPT2Tokenizer, "llama": tf.LlamaTokenizer, "bert": tf.BertTokenizer}
TEXTS = ["Hello world, Zoë met 北京 in Paris", "the man went to the store </s><|endoftext|>[SEP]"]


@pytest.fixture(scope="module")
def classifiers(engines, tmp_path_factory):
    return {
        family: make_adapter(engines(family).model, tmp_path_factory.mktemp(family)) for family in CLASSES
    }


@pytest.fixture
def saved(engines, classifiers, tmp_path):
    def save(family, kind=tf.AutoTokenizer, **options):
        folder = shutil.copytree(classifiers[family], tmp_path / str(len(list(tmp_path.iterdir()))))
        kind.from_pretrained(engines(family).model, **options).save_pretrained(folder)
        return folder

    return save


def scores(engine, digest, item, **options):
    ranked = engine.ask(TASK, item, digest=digest, **options)
    return [each["score"] for each in sorted(ranked, key=lambda each: each["label"])]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"add_eos_token": True}),
        ("gpt2", {"add_prefix_space": True}),
        ("llama", {"add_eos_token": True, "add_bos_token": True}),
        ("bert", {"do_lower_case": False}),
        ("bert", {"split_special_tokens": True}),
    ],
)
def test_the_adapters_tokenizer_is_used(engines, classifiers, saved, family, options):
    engine, folder = engines(family), saved(family, CLASSES[family], **options)
    text, digest = " ".join(TEXTS) + " .", engine.upload(folder)
    expected = Reference(engine.model, TASK, folder).classify(text)
    assert expected != pytest.approx(
        Reference(engine.model, TASK, classifiers[family]).classify(text), abs=1e-3
    )
    assert scores(engine, digest, text) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_random_settings_match_the_reference_or_are_refused_by_name(engines, saved, seed):
    chance = random.Random(seed)
    family = chance.choice(list(CLASSES))
    flags = ["add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "strip_accents", "legacy"]
    choices = {flag: [True, False] for flag in [*flags, "split_special_tokens", "tokenize_chinese_chars"]} | {
        "truncation_side": ["left", "right"],
        "padding_side": ["left", "right"],
        "model_max_length": [9, 14, 10**30],
        "model_input_names": [["input_ids", "attention_mask"]],
    }
    options = {key: chance.choice(choices[key]) for key in chance.sample(list(choices), 4)}
    engine, folder = (
        engines(family),
        saved(family, chance.choice([CLASSES[family], tf.AutoTokenizer]), **options),
    )
    if chance.random() < 0.2:
        edit(folder / "tokenizer_config.json", init_inputs=["vocab.txt"])
        with pytest.raises(InvalidAdapter, match="`init_inputs` in tokenizer_config"):
            engine.upload(folder)
        return
    digest, reference = engine.upload(folder), Reference(engine.model, TASK, folder)
    for texts in (TEXTS[:1], TEXTS[1:], TEXTS):
        inputs = reference.tokenizer(*texts, truncation=True, return_tensors="pt")
        expected = reference.model(**inputs).logits[0].softmax(-1).tolist()
        item = TextPair(*texts) if texts[1:] else texts[0]
        assert scores(engine, digest, item, truncation="longest_first") == pytest.approx(expected, abs=1e-4)


def test_settings_without_a_tokenizer_json_go_over_the_bases(engines, saved):
    engine, folder = engines("llama"), saved("llama", add_bos_token=True, add_eos_token=True)
    expected = Reference(engine.model, TASK, folder).classify(TEXTS[0])
    (folder / "tokenizer.json").unlink()  # as a SentencePiece tokenizer was saved
    edit(folder / "tokenizer_config.json", add_bos_token=True, add_eos_token=True)
    assert scores(engine, engine.upload(folder), TEXTS[0]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("named_in", ["config.json", "tokenizer"])
def test_the_adapters_pad_token_picks_the_row(engines, saved, named_in):
    engine, folder = (
        engines("llama"),
        saved("llama", **({"pad_token": "</s>"} if named_in == "tokenizer" else {})),
    )
    if named_in == "config.json":
        (folder / "config.json").write_text('{"pad_token_id": 2}')
    digest, reference = engine.upload(folder), Reference(engine.model, TASK, folder, pad_token_id=2)
    for text in ("the cat</s>", "the cat<pad>"):
        assert scores(engine, digest, text) == pytest.approx(reference.classify(text), abs=1e-4)


def text_twice():
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {"type": "TemplateProcessing", "single": [text, text], "pair": [text], "special_tokens": {}}


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        (
            "tokenizer.json",
            {"normalizer": {"type": "Replace", "pattern": {"Regex": "(a+)+b"}, "content": ""}},
            "`normalizer`",
        ),
        (
            "tokenizer.json",
            {"normalizer": {"type": "Sequence", "normalizers": [{"type": "ByteLevel"}] * 30}},
            "`normalizer`",
        ),
        ("tokenizer.json", {"post_processor": text_twice()}, "`post_processor`"),
        ("tokenizer_config.json", {"tokenizer_class": "AutoModel"}, "`tokenizer_class`"),
        ("tokenizer_config.json", {"vocab": "words.txt"}, "`vocab`"),
        ("tokenizer_config.json", {"truncation_side": "middle"}, "damaged"),
        ("tokenizer_config.json", {"pad_token": "[NEW]"}, "has no embedding"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(engines, saved, file, changes, cause):
    folder = saved("llama")
    edit(folder / file, **changes)
    with pytest.raises(InvalidAdapter, match=cause):
        engines("llama").upload(folder)


def test_a_bases_own_settings(bases, tmp_path):
    folder = shutil.copytree(bases("llama"), tmp_path / "base")
    edit(folder / "tokenizer_config.json", split_special_tokens=True, sanitize_control_tokens=True)
    reference = Reference(folder, "text-generation")
    with LocalEngine(folder) as engine:
        [answer] = engine.ask("text-generation", "the </s> cat", max_new_tokens=1)
        assert answer.prompt_tokens == len(reference.prompt_ids("the </s> cat")) > 5
    edit(folder / "tokenizer_config.json", split_special_tokens=False)
    with LocalEngine(folder) as engine:
        assert engine.ask("text-generation", Chat([Message("user", "hello")]), max_new_tokens=1)
        with pytest.raises(InvalidInput, match="sanitize_control_tokens"):
            engine.ask("text-generation", Chat([Message("user", "hello</s>")]))
