"""Marian, mBART and NLLB, with their language codes, against `generate` as their model cards call it."""

import functools
import io
import json

import peft
import pytest
import sentencepiece
import torch
import transformers as tf

from loramux.errors import InvalidAdapter, InvalidInput
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.tokenizers import CORPUS

TEXTS = ["the man went to the store", "Zoë: 北京 ää, </s> <pad> where is  my card ? ", " ".join(CORPUS)]
SIZES = {"d_model": 32, "init_std": 0.3, "scale_embedding": True, "max_position_embeddings": 512} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", *dict.fromkeys("".join(CORPUS).replace(" ", ""))]


def marian_tokenizer(folder, codes=()):
    names = ["</s>", "<unk>", *codes]
    for side, corpus in (("source", CORPUS), ("target", [line[::-1] + " ä" for line in CORPUS])):
        proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus),
            model_writer=proto,
            vocab_size=50,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        (folder / f"{side}.spm").write_bytes(proto.getvalue())
        model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
        names += model.id_to_piece(list(range(3, len(model))))
    (folder / "vocab.json").write_text(
        json.dumps({name: id for id, name in enumerate(dict.fromkeys([*names, "<pad>"]))})
    )
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return tf.MarianTokenizer(*files, source_lang="en", target_lang="de")


# The family, its tokenizer, two of its codes, and the setting that takes the target's.
KINDS = {
    "marian": ("marian", marian_tokenizer, None, None),
    "marian-many": ("marian", lambda folder: marian_tokenizer(folder, [">>fra<<", ">>por<<"]), None, None),
    "mbart": (
        "mbart",
        lambda _: tf.MBartTokenizer([(each, -1.0) for each in PIECES]),
        ("de_DE", "ro_RO"),
        "decoder_start_token_id",
    ),
    "mbart50": (
        "mbart",
        lambda _: tf.MBart50Tokenizer([(each, -1.0) for each in PIECES[1:]]),
        ("de_DE", "ro_RO"),
        "forced_bos_token_id",
    ),
    "nllb": (
        "m2m_100",
        lambda _: tf.NllbTokenizer({each: id for id, each in enumerate(PIECES)}),
        ("deu_Latn", "ron_Latn"),
        "forced_bos_token_id",
    ),
}


@pytest.fixture(scope="module")
def translators(tmp_path_factory):
    started = []

    @functools.cache
    def engine(kind, **settings):
        family, make_tokenizer, _, _ = KINDS[kind]
        folder = tmp_path_factory.mktemp(kind)
        tokenizer = make_tokenizer(folder)
        pad, end = tokenizer.pad_token_id, tokenizer.eos_token_id
        ids = {
            "pad_token_id": pad,
            "eos_token_id": end,
            "decoder_start_token_id": pad if family == "marian" else end,
        }
        config = tf.AutoConfig.for_model(family, vocab_size=len(tokenizer), **SIZES | ids)
        torch.manual_seed(0)
        model = tf.AutoModelForSeq2SeqLM.from_config(config)
        with torch.no_grad():  # With its own large table, a tied model only repeats its last token.
            model.get_input_embeddings().weight *= 0.3
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        saved = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(saved | {"src_lang": None}))  # as published
        started.append(LocalEngine(folder, **settings))
        return started[-1]

    yield engine
    for one in started:
        one.close()


@torch.no_grad()
def translated(reference, text, **options):
    """The tokens, their text, and their log-probabilities."""
    source = reference.tokenizer(text, return_tensors="pt")
    row = reference.model.generate(**source, max_new_tokens=10, **options)
    logprobs = reference.model(**source, decoder_input_ids=row[:, :-1]).logits[0].log_softmax(-1)
    text = reference.tokenizer.decode(row[0], skip_special_tokens=True)
    return row[0, 1:].tolist(), text, logprobs.gather(1, row[0, 1:, None])[:, 0].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_translations_with_adapters_and_beams_share_a_batch(translators, tmp_path, kind):
    engine, (_, _, codes, setting) = translators(kind), KINDS[kind]
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "fc1"])
    adapter = make_adapter(engine.model, tmp_path, "translation", config=config)
    tf.AutoTokenizer.from_pretrained(engine.model).save_pretrained(adapter)
    models = [(a and engine.upload(a), Reference(engine.model, "translation", a)) for a in (None, adapter)]
    calls = []
    with engine.paused():
        for beams, (digest, reference) in ((beams, model) for beams in (1, 3) for model in models):
            for text in TEXTS:
                asked, options, prefix = {}, {"num_beams": beams}, ""
                if codes:
                    source, target = codes[:: 1 if digest else -1]
                    reference.tokenizer.src_lang = source
                    asked = {"src_lang": source, "tgt_lang": target}
                    options[setting] = reference.tokenizer.convert_tokens_to_ids(target)
                elif kind == "marian-many":
                    asked, prefix = {"tgt_lang": "por"}, ">>por<< "
                call = engine.start(
                    "translation", text, digest=digest, max_new_tokens=10, num_beams=beams, **asked
                )
                calls.append((call, translated(reference, prefix + text, **options)))
    for call, (ids, text, logprobs) in calls:
        (result,) = call.result()
        assert [token.id for token in result.tokens] == ids
        assert result.text.strip() == text.strip()
        assert [token.logprob for token in result.tokens] == pytest.approx(logprobs, abs=1e-4)


def test_saved_languages_are_the_defaults(translators, tmp_path):
    engine = translators("nllb")
    adapter = make_adapter(
        engine.model, tmp_path, "translation", config=peft.LoraConfig(target_modules=["q_proj"])
    )
    codes = {"src_lang": "deu_Latn", "tgt_lang": "ron_Latn"}
    expected = engine.ask("translation", TEXTS[0], digest=engine.upload(adapter), max_new_tokens=8, **codes)
    tf.AutoTokenizer.from_pretrained(engine.model, **codes).save_pretrained(adapter)
    assert engine.ask("translation", TEXTS[0], digest=engine.upload(adapter), max_new_tokens=8) == expected
    assert engine.engine.info.tasks == ("text-generation", "translation")


@pytest.mark.parametrize(
    ("kind", "text", "asked", "cause"),
    [
        ("nllb", "a", {"src_lang": "deu_Latn"}, "Set `tgt_lang`"),
        ("nllb", "a", {"tgt_lang": "deu_Latn"}, "Set `src_lang`"),
        ("mbart50", "a", {"src_lang": "en_XX", "tgt_lang": "de"}, "no language 'de'.* such as de_DE"),
        ("marian", "a", {"tgt_lang": "fr"}, "translates into `de`"),
        ("marian", "a", {"src_lang": "fr"}, "translates from `en`"),
        ("marian-many", "a", {}, "such as fra, por"),
        ("marian-many", ">>spa<< a", {}, "no language 'spa'"),
        ("marian-many", ">>fra<< a", {"tgt_lang": "por"}, "names another language"),
    ],
)
def test_a_missing_or_wrong_language_is_refused(translators, kind, text, asked, cause):
    with pytest.raises(InvalidInput, match=cause):
        translators(kind).ask("translation", text, **asked)


def test_tokens_cannot_be_added_to_marian(translators, tmp_path):
    engine = translators("marian")
    make_adapter(engine.model, tmp_path, "translation", config=peft.LoraConfig(target_modules=["q_proj"]))
    (tmp_path / "added_tokens.json").write_text('{"new": 5}')
    with pytest.raises(InvalidAdapter, match='"new" is not supported on a Marian'):
        engine.upload(tmp_path)


@pytest.mark.parametrize("kind", ["marian", "nllb"])
@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"dtype": "bfloat16", "kernels": "torch"}], ids=str
)
def test_rounded_weights_give_nearly_the_same_scores(translators, kind, settings):
    codes = dict(zip(("src_lang", "tgt_lang"), KINDS[kind][2] or (), strict=False))
    exact, rounded = (
        engine.ask("translation", TEXTS[0], max_new_tokens=3, **codes)[0].tokens[0].logprob
        for engine in (translators(kind), translators(kind, **settings))
    )
    assert rounded == pytest.approx(exact, abs=0.15)
