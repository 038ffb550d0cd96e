"""Question answering, zero-shot labels and next sentences through real clients, held against transformers."""

import json

import pytest
import torch
import transformers

from loramux.v1 import inference_pb2 as pb
from tests.api.zoo import TEXTS, close_to, fields_of

QUESTION = "where is the cat ?"
CONTEXT = "she met him in paris on monday and they were happy"  # each word is one token
CANDIDATES = ["milk", "card", "paris"]


def ranked(labels, scores) -> list[dict]:
    pairs = sorted(zip(scores.tolist(), labels, strict=True), reverse=True)
    return [{"label": label, "score": score} for score, label in pairs]


def expected_answers(zoo, top_k, longest=15, context=CONTEXT) -> list[dict]:
    """Every span is tried. The first token, which stands for no answer, shares in the softmax."""
    reference = zoo.references["answerer"]
    encoded = reference.tokenizer(QUESTION, context, return_offsets_mapping=True)
    rows = [row for row, text in enumerate(encoded.sequence_ids()) if text == 1]
    offsets, outputs = [encoded.offset_mapping[row] for row in rows], reference.outputs(QUESTION, context)
    begins, ends = (
        logits[0, [0, *rows]].softmax(-1)[1:] for logits in (outputs.start_logits, outputs.end_logits)
    )
    spans = [
        (
            float(begins[first] * ends[last]),
            offsets[first][0],
            offsets[last][1],
        )
        for first in range(len(rows))
        for last in range(first, min(first + longest, len(rows)))
    ]
    return [
        {"answer": context[start:end], "score": score, "start": start, "end": end}
        for score, start, end in sorted(spans, reverse=True)[:top_k]
    ]


def test_an_answer_on_each_protocol(zoo):
    [best], [other] = expected_answers(zoo, 1), expected_answers(zoo, 1, context="hello world")
    found = zoo.hub("answerer", "question-answering").question_answering(QUESTION, CONTEXT)
    assert fields_of([found], [best]) == close_to([best])
    contexts = [CONTEXT, "hello world"]
    inputs = [{"question": QUESTION, "context": context} for context in contexts]
    assert zoo.post("answerer", "question-answering", inputs) == close_to([best, other])
    results = zoo.rpc("AnswerQuestions", model="answerer", texts=[QUESTION] * 2, contexts=contexts).results
    assert [fields_of(result.answers, [best]) for result in results] == close_to([[best], [other]])
    command = ("run", "question-answering", "answerer", QUESTION, "--context", CONTEXT)
    assert zoo.cli.json(*command) == close_to(best)
    assert zoo.cli(*command).ok.splitlines()[2].strip().startswith(best["answer"])


def test_several_short_answers(zoo):
    expected, options = expected_answers(zoo, 4, longest=2), {"top_k": 4, "max_answer_len": 2}
    found = zoo.hub("answerer", "question-answering").question_answering(QUESTION, CONTEXT, **options)
    assert fields_of(found, expected) == close_to(expected)
    [result] = zoo.rpc(
        "AnswerQuestions", model="answerer", texts=[QUESTION], contexts=[CONTEXT], **options
    ).results
    assert fields_of(result.answers, expected) == close_to(expected)


def test_answers_from_every_window_index_the_callers_context(zoo):
    context = "👩‍👩‍👧 Zoë met Ada in 北京. " * 8
    options = {"top_k": 1000, "max_answer_len": 1, "max_seq_len": 32, "doc_stride": 4}
    options |= {"handle_impossible_answer": True, "align_to_words": False}
    found = zoo.post("answerer", "question-answering", {"question": QUESTION, "context": context}, **options)
    tokens = zoo.references["answerer"].tokenizer(context, return_offsets_mapping=True).offset_mapping
    assert {(span["start"], span["end"]) for span in found} == set(tokens)  # (0, 0) is no answer
    assert all(span["answer"] == context[span["start"] : span["end"]] for span in found)
    [result] = zoo.rpc(
        "AnswerQuestions", model="answerer", texts=[QUESTION], contexts=[context], **options
    ).results
    assert fields_of(result.answers, found) == close_to(found)


def test_eval_scores_answers(zoo, tmp_path):
    answer = expected_answers(zoo, 1)[0]["answer"]
    answers = [f"The {answer}.", {"text": ["elsewhere", answer]}, f"{answer} {answer}", "elsewhere"]
    rows = [json.dumps({"question": QUESTION, "context": CONTEXT, "answers": own}) for own in answers]
    (data := tmp_path / "questions.jsonl").write_text("\n".join(rows))
    report = zoo.cli.json("eval", "answerer", "--data", data)
    assert report["scores"] == close_to({"f1": (1 + 1 + 2 / 3 + 0) / 4, "exact_match": 0.5})


@pytest.fixture(scope="module")
def zero_shot(zoo, base_paths):
    """transformers' own pipeline."""
    reference = zoo.references["entailer"]
    reference.model.config.label2id = {"contradiction": 0, "neutral": 1, "entailment": 2}
    pipeline = transformers.pipeline(
        "zero-shot-classification", reference.model, tokenizer=reference.tokenizer, device="cpu"
    )

    def expected(text, **options) -> list[dict]:
        output = pipeline(text, CANDIDATES, **options)
        return ranked(output["labels"], torch.tensor(output["scores"]))

    return expected


@pytest.mark.parametrize("options", [{}, {"multi_label": True, "hypothesis_template": "it is a {} ."}])
def test_zero_shot_on_each_protocol(zoo, zero_shot, options):
    task, expected = "zero-shot-classification", [zero_shot(text, **options) for text in TEXTS]
    labels = zoo.hub("entailer", task).zero_shot_classification(TEXTS[0], CANDIDATES, **options)
    assert fields_of(labels, expected[0]) == close_to(expected[0])
    assert zoo.post("entailer", task, TEXTS, candidate_labels="milk, card,paris", **options) == close_to(
        expected
    )
    results = zoo.rpc(
        "ClassifyZeroShot", model="entailer", texts=TEXTS, candidate_labels=CANDIDATES, **options
    ).results
    assert [fields_of(result.labels, expected[0]) for result in results] == close_to(expected)
    flags = [f"--parameter={name}={json.dumps(value)}" for name, value in options.items()]
    shown = zoo.cli.json("run", task, "entailer", TEXTS[0], "--labels", ",".join(CANDIDATES), *flags)
    assert shown == close_to(expected[0])


def test_eval_offers_the_files_labels_to_a_zero_shot_model(zoo, zero_shot, tmp_path):
    rows = [f"{TEXTS[0]},{item['label']}" for item in zero_shot(TEXTS[0])]
    (data := tmp_path / "texts.csv").write_text("\n".join(["text,label", rows[0], *rows]))
    report = zoo.cli.json("eval", "entailer", "--task", "zero-shot-classification", "--data", data)
    assert report["scores"]["accuracy"] == 0.5


@torch.no_grad()
def test_next_sentence_on_each_protocol(zoo, base_paths, tmp_path):
    task, tokenizer = "next-sentence-prediction", zoo.references["intent"].tokenizer
    model = transformers.AutoModelForNextSentencePrediction.from_pretrained(base_paths["bert"])
    expected = ranked(
        ["IsNext", "NotNext"], model(**tokenizer(*TEXTS, return_tensors="pt")).logits[0].softmax(-1)
    )

    # InferenceClient has no method for this task, but the one for classification passes a pair through.
    labels = zoo.hub("bert", task).text_classification({"text": TEXTS[0], "text_pair": TEXTS[1]})
    assert fields_of(labels, expected) == close_to(expected)
    request = {"model": "bert", "texts": TEXTS[:1], "text_pairs": TEXTS[1:]}
    [result] = zoo.rpc("PredictNextSentence", **request, top_k=1, truncation=pb.TRUNCATION_ONLY_FIRST).results
    assert fields_of(result.labels, expected) == close_to(expected[:1])
    assert zoo.cli.json("run", task, "bert", TEXTS[0], "--pair", TEXTS[1]) == close_to([expected])

    rows = [",".join([*TEXTS, expected[rank]["label"]]) for rank in (0, 0, 0, 1)]
    (data := tmp_path / "pairs.csv").write_text("\n".join(["text,text_pair,label", *rows]))
    assert zoo.cli.json("eval", "bert", "--task", task, "--data", data)["scores"]["accuracy"] == 0.75
