"""Each task on a published checkpoint, unquantized, against transformers and PEFT."""

import peft
import pytest
import torch
import transformers

from loramux.parameters import Question, TextPair
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.parity import Case
from tests.support.reference import Reference

ARTICLE = (
    "The town council voted on Tuesday to close the old bridge for repairs. Engineers found cracks in two of its "
    "piers after the spring floods. The work is expected to take nine months and to cost four million dollars. "
    "Drivers will be sent over the northern crossing, and a ferry will carry people on foot. Shop owners near "
    "the river said that they feared losing customers during the summer, and asked the council for help."
)


def test_t5_translates_and_summarizes(tmp_path):
    with LocalEngine("google-t5/t5-small") as engine:
        assert engine.ask("translation", "The house is wonderful.")[0].text == "Das Haus ist wunderbar."
        french = engine.ask("translation", "The house is wonderful.", tgt_lang="fr")
        assert french[0].text == "La maison est merveilleuse."
        config = peft.LoraConfig(r=2, lora_alpha=0.5, target_modules=["q", "v"])
        adapter = make_adapter(engine.model, tmp_path, "summarization", config=config)
        summary = engine.ask("summarization", ARTICLE, digest=engine.upload(adapter), max_new_tokens=40)[0]
    reference = Reference("google-t5/t5-small", "summarization", adapter)
    settings = {"num_beams": 4, "length_penalty": 2.0, "min_length": 30, "no_repeat_ngram_size": 3}
    assert summary.text == reference.generate(f"summarize: {ARTICLE}", 40, early_stopping=True, **settings)


def test_minilm_embeds_as_sentence_transformers_does():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Where is my card?", "👩‍👩‍👧 Zoë met Zoë in 北京", ARTICLE * 5]
    with LocalEngine(name) as engine:
        assert engine.engine.info.embedding_window == 256
        vectors = engine.start("feature-extraction", *texts, truncate=True).done().results
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(vectors), expected, atol=1e-4, rtol=0)


def test_distilbert_answers_from_a_context_of_any_length():
    name, task = "distilbert/distilbert-base-cased-distilled-squad", "question-answering"
    question, far = "How long will the work take?", "Nothing happened here today. " * 150 + ARTICLE
    with LocalEngine(name) as engine:
        near, distant = (
            engine.start(task, Question(question, ARTICLE), Question(question, far)).done().results
        )
    assert near[0]["answer"] == distant[0]["answer"] == "nine months"
    assert distant[0]["start"] == far.index("nine months")
    reference = Reference(name, task)
    outputs = reference.outputs(question, ARTICLE)
    rows = [
        0,
        *(row for row, text in enumerate(reference.tokenizer(question, ARTICLE).sequence_ids()) if text),
    ]
    begin, end = (logits[0, rows].softmax(-1).max() for logits in (outputs.start_logits, outputs.end_logits))
    assert near[0]["score"] == pytest.approx(float(begin * end), abs=1e-4)


@pytest.mark.large
def test_bert_tells_the_next_sentence_and_shows_its_attention():
    name, task = "google-bert/bert-base-uncased", "next-sentence-prediction"
    first, text = "The man went to the store.", "The cat drank the milk because it was hungry."
    seconds = ["He bought a gallon of milk.", "Penguins are flightless birds."]
    with LocalEngine(name) as engine:
        results = engine.start(task, *(TextPair(first, second) for second in seconds)).done().results
        attention = engine.ask("attention", text, layer=8, head=10)
    reference = Reference(name, task, attn_implementation="eager")
    assert [result[0]["label"] for result in results] == ["IsNext", "NotNext"]
    expected = [max(reference.classify(first, second)) for second in seconds]
    assert [result[0]["score"] for result in results] == pytest.approx(expected, abs=1e-4)
    layers = reference.model(
        **reference.tokenizer(text, return_tensors="pt"), output_attentions=True
    ).attentions
    torch.testing.assert_close(torch.tensor(attention["weights"]), layers[8][0, 10], atol=1e-4, rtol=0)


@pytest.mark.large
@pytest.mark.parametrize("name", ["albert/albert-base-v2", "answerdotai/ModernBERT-base"])
def test_other_encoders(tmp_path, name):
    config = peft.LoraConfig(r=2, lora_alpha=0.5, target_modules=["query", "Wqkv"])
    with LocalEngine(name) as engine:
        adapter = make_adapter(name, tmp_path, config=config)
        for case in (Case(engine, "fill-mask"), Case(engine, "text-classification", adapter)):
            for text in ("The capital of France is [MASK].", f"{ARTICLE} {ARTICLE} The [MASK] agreed."):
                case.start(text)()


@pytest.mark.large
def test_bart_summarizes_with_its_own_settings():
    with LocalEngine("facebook/bart-large-cnn") as engine:
        summary = engine.ask("summarization", ARTICLE)[0]
    assert summary.text == Reference("facebook/bart-large-cnn", "summarization").generate(ARTICLE, 141)


@pytest.mark.large
def test_bart_labels_without_examples():
    name, labels = "facebook/bart-large-mnli", ["cooking", "infrastructure", "sports"]
    with LocalEngine(name) as engine:
        result = engine.ask("zero-shot-classification", ARTICLE, candidate_labels=labels)
    expected = transformers.pipeline("zero-shot-classification", name, device="cpu")(ARTICLE, labels)
    assert [item["label"] for item in result] == expected["labels"]
    assert result[0]["label"] == "infrastructure"
    assert [item["score"] for item in result] == pytest.approx(expected["scores"], abs=1e-4)
