"""Rerank scores of a base and of an adapter, against sentence-transformers' `CrossEncoder`."""

import json

import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from loramux.errors import UnsupportedTask
from loramux.parameters import TextPair
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base

QUERY = "where is my card ?"
DOCUMENTS = ["My card has not arrived.", "Zoë met Zoë in 北京", "", "the man went to the store " * 200]


def assert_same_scores(engine, reference, digest=None):
    pairs = [(QUERY, document) for document in DOCUMENTS]
    scores = engine.start("rerank", *(TextPair(*pair) for pair in pairs), digest=digest).done().results
    expected = reference.predict(pairs, activation_fn=torch.nn.Sigmoid(), batch_size=1)
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
    assert torch.tensor(scores).logit() == pytest.approx(torch.tensor(expected).logit(), abs=1e-3)


def test_a_published_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with LocalEngine(name) as engine:
        assert_same_scores(engine, CrossEncoder(name, device="cpu"))


def test_a_saved_prompt_and_length_are_followed_on_a_base_and_an_adapter(tmp_path):
    base = tiny_base("bert", tmp_path / "base", transformers.AutoModelForSequenceClassification, num_labels=1)
    model = CrossEncoder(str(base), max_length=40, prompts={"query": "one "}, default_prompt_name="query")
    model.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    with LocalEngine(tmp_path / "saved") as engine:
        assert_same_scores(engine, model)
        model = CrossEncoder(str(base), max_length=20, prompts={"query": "two "}, default_prompt_name="query")
        model.add_adapter(peft.LoraConfig(task_type="SEQ_CLS", r=4, init_lora_weights=False))
        model.save_pretrained(str(tmp_path / "adapter"), create_model_card=False)
        assert_same_scores(engine, model, engine.upload(tmp_path / "adapter"))


def test_files_that_cannot_be_followed_are_named(engines, tmp_path):
    engine = engines("bert")
    make_adapter(engine.model, tmp_path, labels=1)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "CrossEncoder"}))
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    digest = engine.upload(tmp_path)
    with pytest.raises(UnsupportedTask, match="`do_lower_case`"):
        engine.ask("rerank", TextPair("a", "b"), digest=digest)
    assert engine.ask("text-classification", TextPair("a", "b"), digest=digest)
