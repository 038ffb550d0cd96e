"""Question answering, zero-shot labels, next sentences, embeddings and attention, against their references."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from loramux.errors import InvalidInput, UnsupportedTask
from loramux.parameters import Question, TextPair
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base, usual_targets
from tests.support.reference import Reference

TEXT = "the man went to the store and he bought a gallon of milk"
QUESTION = "where is my card ?"


def best_spans(reference, context, count):
    """By trying every span of one window. Each is (start, end, probability)."""
    encoding = reference.tokenizer(QUESTION, context, return_offsets_mapping=True)
    rows = [0, *(row for row, text in enumerate(encoding.sequence_ids()) if text == 1)]
    outputs = reference.outputs(QUESTION, context)
    begins, ends = (logits[0, rows].softmax(-1) for logits in (outputs.start_logits, outputs.end_logits))
    offsets = [encoding.offset_mapping[row] for row in rows]
    spans = [
        (offsets[first][0], offsets[last][1], float(begins[first] * ends[last]))
        for first in range(1, len(rows))
        for last in range(first, min(first + 15, len(rows)))
    ]
    return sorted(spans, key=lambda span: -span[2])[:count]


def assert_spans(answers, expected, context):
    assert [(answer["start"], answer["end"]) for answer in answers] == [span[:2] for span in expected]
    assert [answer["score"] for answer in answers] == pytest.approx([span[2] for span in expected], abs=1e-5)
    assert all(answer["answer"] == context[answer["start"] : answer["end"]] for answer in answers)


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "deberta-v2"])
def test_answers_are_the_likeliest_spans(engines, tmp_path, family):
    engine, task = engines(family), "question-answering"
    config = peft.LoraConfig(target_modules=usual_targets(engine.model), modules_to_save=["classifier"])
    adapter = make_adapter(engine.model, tmp_path, task, config=config)
    answers = engine.ask(task, Question(QUESTION, TEXT), digest=engine.upload(adapter), top_k=4)
    assert_spans(answers, best_spans(Reference(engine.model, task, adapter), TEXT, 4), TEXT)


def test_segments_reach_a_span_finder_unless_peft_drops_them(tmp_path):
    task = "question-answering"
    base = tiny_base("bert", tmp_path / "base", transformers.AutoModelForQuestionAnswering)
    config = peft.LoraConfig(
        target_modules=["query"], modules_to_save=["qa_outputs"], init_lora_weights=False
    )
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(base)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "no-task")
    with LocalEngine(base) as engine:
        for adapter in (None, tmp_path / "no-task"):
            answers = engine.ask(task, Question(QUESTION, TEXT), digest=adapter and engine.upload(adapter))
            assert_spans(answers, best_spans(Reference(base, task, adapter), TEXT, 1), TEXT)


def test_a_long_context_is_read_in_windows(engines, tmp_path):
    engine, task = engines("bert"), "question-answering"
    adapter = make_adapter(engine.model, tmp_path, task)
    digest, reference = engine.upload(adapter), Reference(engine.model, task, adapter)
    words = f"{TEXT} . she met him in paris on monday and they were happy . once upon a time there was a cat".split()
    context, best = " ".join(words), {}
    for first in range(0, len(words) - 4, 12):  # A window of 24 has room for 16 words, and they share 4.
        shift = len(" ".join([*words[:first], ""]))
        for start, end, score in best_spans(reference, " ".join(words[first : first + 16]), 3):
            best[start + shift, end + shift] = max(score, best.get((start + shift, end + shift), 0))
    expected = sorted(((*span, score) for span, score in best.items()), key=lambda span: -span[2])[:3]
    options = {"digest": digest, "max_seq_len": 24, "doc_stride": 4}
    assert_spans(engine.ask(task, Question(QUESTION, context), top_k=3, **options), expected, context)

    pieces = engine.ask(task, Question(QUESTION, "👩‍👩‍👧 Zoë  xyzzy\r\n北京"), digest=digest, top_k=100)
    assert {answer["answer"] for answer in pieces if len(answer["answer"].split()) == 1} == {
        "👩‍👩‍👧", "Zoë", "xyzzy", "北", "京", "北京",
    }  # fmt: skip
    with pytest.raises(InvalidInput, match="The question has 40 tokens"):
        engine.ask(task, Question("cat " * 40, context), **options)


@pytest.mark.parametrize("family", ["bert", "bart"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_zero_shot_matches_the_pipeline(engines, tmp_path, family, multi_label):
    engine, names = engines(family), ["contradiction", "neutral", "entailment"]
    adapter = make_adapter(engine.model, tmp_path, labels=names)
    reference = Reference(
        engine.model, "text-classification", adapter, label2id={n: i for i, n in enumerate(names)}
    )
    pipeline = transformers.ZeroShotClassificationPipeline(
        model=reference.model.merge_and_unload(), tokenizer=reference.tokenizer
    )
    options = {"candidate_labels": ["milk", "a cat", "paris"], "multi_label": multi_label}
    expected = pipeline(TEXT, **options)
    result = engine.ask("zero-shot-classification", TEXT, digest=engine.upload(adapter), **options)
    assert [item["label"] for item in result] == expected["labels"]
    assert [item["score"] for item in result] == pytest.approx(expected["scores"], abs=1e-4)


def test_zero_shot_needs_an_entailment_head(engines, tmp_path):
    engine = engines("bert")
    digest = engine.upload(make_adapter(engine.model, tmp_path))
    with pytest.raises(UnsupportedTask, match="text-classification"):
        engine.ask("zero-shot-classification", TEXT, digest=digest, candidate_labels=["milk"])


def test_next_sentence_with_and_without_an_adapter(engines, tmp_path):
    engine, task = engines("bert"), "next-sentence-prediction"
    config = peft.LoraConfig(target_modules=["query", "dense", "seq_relationship"])
    for adapter in (None, make_adapter(engine.model, tmp_path, task, config=config)):
        result = engine.ask(task, TextPair(TEXT, QUESTION), digest=adapter and engine.upload(adapter))
        expected = Reference(engine.model, task, adapter).classify(TEXT, QUESTION)
        scores = {item["label"]: item["score"] for item in result}
        assert [scores["IsNext"], scores["NotNext"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("family", "pool"), [("bert", lambda x: x.mean(0)), ("llama", lambda x: x[-1])])
def test_embeddings_without_pooling_files(engines, tmp_path, family, pool):
    engine, task = engines(family), "feature-extraction"
    adapter = make_adapter(engine.model, tmp_path, task)
    digest, reference = engine.upload(adapter), Reference(engine.model, task, adapter)
    expected = pool(reference.outputs(TEXT).last_hidden_state[0])
    assert engine.ask(task, TEXT, digest=digest) == pytest.approx(expected.tolist(), abs=1e-4)
    unit = engine.ask(task, reference.prompt_ids(TEXT), digest=digest, normalize=True)
    assert unit == pytest.approx((expected / expected.norm()).tolist(), abs=1e-4)


def test_embeddings_follow_the_files_that_sentence_transformers_saves(bases, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    parts = [
        modules.Transformer(str(bases("mpnet")), max_seq_length=12),
        modules.Pooling(64, ["cls", "max", "weightedmean", "mean_sqrt_len_tokens"]),
        modules.Dense(256, 10),
        modules.Normalize(),
    ]
    model = SentenceTransformer(
        modules=parts, prompts={"query": "one "}, default_prompt_name="query", device="cpu"
    )
    model.save(str(tmp_path / "base"), create_model_card=False)
    with LocalEngine(tmp_path / "base") as engine:
        for text in ("hello", TEXT):
            vector = engine.ask("feature-extraction", text, truncate=True)
            assert vector == pytest.approx(model.encode(text).tolist(), abs=1e-4)
        with pytest.raises(InvalidInput, match="window is 12"):
            engine.ask("feature-extraction", TEXT)


def test_pooling_that_is_not_understood_is_not_guessed(bases, tmp_path):
    shutil.copytree(bases("bert"), tmp_path, dirs_exist_ok=True)
    modules = [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1", "type": "sentence_transformers.models.LSTM"},
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with LocalEngine(tmp_path) as engine:
        assert "feature-extraction" not in engine.engine.info.tasks


@pytest.mark.parametrize("family", ["bert", "albert", "modernbert", "gpt2", "mistral"])
def test_attention_weights(engines, tmp_path, family):
    engine = engines(family, max_batch_tokens=24) if family == "gpt2" else engines(family)
    adapter = make_adapter(engine.model, tmp_path, "feature-extraction")
    reference = Reference(engine.model, "feature-extraction", adapter, attn_implementation="eager")
    text = f"{TEXT} . " * 3
    inputs = reference.tokenizer(text, return_tensors="pt")
    layers = reference.model(**inputs, output_attentions=True).attentions
    digest = engine.upload(adapter)
    with engine.paused():
        calls = [engine.start("attention", text, digest=digest, **o) for o in ({}, {"layer": 1, "head": 3})]
    results = [call.result() for call in calls]
    results.append(engine.ask("attention", text, digest=digest, layer=0, head=0))  # with its prefix cached
    assert results[0]["tokens"] == reference.tokenizer.convert_ids_to_tokens(inputs.input_ids[0])
    for result, expected in zip(
        results, [layers[-1][0].mean(0), layers[1][0, 3], layers[0][0, 0]], strict=True
    ):
        torch.testing.assert_close(torch.tensor(result["weights"]), expected, atol=1e-4, rtol=0)
    with pytest.raises(InvalidInput, match="`head` must be between 0 and 3"):
        engine.ask("attention", text, head=4)
