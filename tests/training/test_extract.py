import json
import random
from pathlib import PurePosixPath

import peft
import pytest
import torch
import transformers

from loramux.errors import InvalidAdapter
from loramux.parameters import Question
from loramux.training.extraction import run
from loramux.training.extraction.agreement import allowed_disagreements, predictions_needed
from loramux.training.extraction.factors import Activations, Difference, factor
from loramux.uploads import select
from tests.cli.invoking import Cli
from tests.support.models import FAMILIES, fresh_model, tiny_base
from tests.support.parity import Case, tasks_of
from tests.support.reference import Reference
from tests.support.tokenizers import CORPUS
from tests.training.samples import write_rows

TEXT = "the man went to the store"
USUAL = [
    ("bert", "text-classification"),
    ("bert", "token-classification"),
    ("bert", "fill-mask"),
    ("distilbert", "text-classification"),
    ("gpt2", "text-generation"),
    ("llama", "text-generation"),
    ("llama", "text-classification"),
    ("t5", "text-generation"),
]
OTHERS = [
    pytest.param(family, task, marks=pytest.mark.large)
    for family in FAMILIES
    for task in tasks_of(family)
    if (family, task) not in USUAL
]
UNADAPTABLE = ("rel_embeddings", "embed_positions")  # DeBERTa's; OPT's and BART's


def fine_tune(base, folder, task, rank=2, scale=0.02, only="", prepare=None, **options):
    """Moves each parameter whose name holds `only`. A matrix moves by a product of that rank."""
    torch.manual_seed(1)
    model, tokenizer = fresh_model(base, task, 3, **options), transformers.AutoTokenizer.from_pretrained(base)
    if prepare:
        prepare(model, tokenizer)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only not in name or any(part in name for part in UNADAPTABLE if part != only):
                continue
            if weight.ndim == 2:
                change = torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1]) / rank**0.5
                weight += scale * change * weight.any(1, keepdim=True)  # Rows of zeros are on purpose.
            else:
                weight += scale * torch.randn_like(weight)
    model.save_pretrained(folder / "tuned")
    tokenizer.save_pretrained(folder / "tuned")
    return folder / "tuned"


def extract(tuned, base, *flags):
    return Cli()("extract", tuned, "--base", base, "--out", tuned.parent / "adapter", "--json", *flags)


def texts_file(folder, count, columns=("text",)):
    chance, words = random.Random(0), " ".join(CORPUS).split()
    rows = [{name: " ".join(chance.choices(words, k=4)) for name in columns} for _ in range(count)]
    return write_rows(folder / "texts.jsonl", rows)


def assert_peft_gives_the_original(base, tuned, task, text=TEXT):
    """To float16's precision. Returns PEFT's model."""
    adapted = Reference(base, task, tuned.parent / "adapter")
    inputs = dict(adapted.tokenizer(text, return_tensors="pt"))
    if adapted.model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        expected = fresh_model(tuned, task)(**inputs)[0]
        torch.testing.assert_close(
            adapted.model(**inputs)[0], expected, atol=0.01 * expected.abs().max(), rtol=0
        )
    return adapted


@pytest.mark.parametrize(("family", "task"), USUAL + OTHERS)
def test_peft_gives_the_original_and_the_engine_gives_pefts(engines, tmp_path, family, task):
    engine = engines(family)
    tuned = fine_tune(engine.model, tmp_path, task)
    report = json.loads(extract(tuned, engine.model).ok)
    assert set(report["ranks"].values()) == {2}
    assert report["bytes"] == (tmp_path / "adapter/adapter_model.safetensors").stat().st_size
    assert report["parameters"] < report["model_parameters"] / 2
    adapted = assert_peft_gives_the_original(engine.model, tuned, task)
    Case(engine, task, tmp_path / "adapter", reference=adapted).check()


def test_question_answering(engines, tmp_path):
    engine, task = engines("bert"), "question-answering"
    tuned = fine_tune(engine.model, tmp_path, task)
    data = texts_file(tmp_path, 30, ("question", "context"))
    assert json.loads(extract(tuned, engine.model, "--rank", 2, "--data", data).ok)["agreement"] == 1
    adapted = assert_peft_gives_the_original(engine.model, tuned, task)

    outputs = adapted.outputs("where", TEXT)
    rows = [0, *range(3, 9)]  # [CLS], and the context
    starts, ends = (logits[0, rows].softmax(0)[1:] for logits in (outputs.start_logits, outputs.end_logits))
    (answer,) = engine.ask(task, Question("where", TEXT), digest=engine.upload(tmp_path / "adapter"))
    assert answer["score"] == pytest.approx(float(starts.outer(ends).triu().max()), abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_embeddings_keep_their_pooling(engines, tmp_path, family):
    engine, task = engines(family), "feature-extraction"
    tuned = fine_tune(engine.model, tmp_path, task)
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()
    ]
    (tuned / "modules.json").write_text(json.dumps(listed))
    (tuned / "1_Pooling").mkdir()
    (tuned / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "max"}))
    data = texts_file(tmp_path, 30)
    assert json.loads(extract(tuned, engine.model, "--rank", 2, "--data", data).ok)["agreement"] == 1
    expected = assert_peft_gives_the_original(engine.model, tuned, task).outputs(TEXT)[0][0].amax(0)
    served = engine.ask(task, TEXT, digest=engine.upload(tmp_path / "adapter"))
    assert served == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "task", "texts"),
    [
        ("bert", "fill-mask", 90),
        ("llama", "text-generation", 12),
        pytest.param("t5", "summarization", 3, marks=pytest.mark.large),
    ],
)
def test_agreement_on_tokens_tells_too_low_a_rank_from_enough(bases, tmp_path, family, task, texts):
    change = {"only": "embeddings", "scale": 0.5} if family == "bert" else {"scale": 0.1}
    tuned, data = fine_tune(bases(family), tmp_path, task, **change), texts_file(tmp_path, texts)
    flags = ("--data", data, "--overwrite", "--agreement", 0.9)
    assert extract(tuned, bases(family), "--rank", 1, *flags).status == 3
    assert extract(tuned, bases(family), "--rank", 2, *flags).status == 0


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", *(pytest.param(name, marks=pytest.mark.large) for name in ("bert", "t5"))]
)
@pytest.mark.parametrize("only", ["", ".1."])  # with the other tokens' rows changed, and not
def test_added_tokens_and_the_chat_template_come_along(engines, tmp_path, family, only):
    def add_token(model, tokenizer):
        tokenizer.add_tokens(["<end>"])
        tokenizer.chat_template = "{{ messages[0].content }}<end>"
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    engine, task = engines(family), tasks_of(family)[0]
    tuned = fine_tune(engine.model, tmp_path, task, only=only, prepare=add_token)
    assert extract(tuned, engine.model).ok
    adapted = assert_peft_gives_the_original(engine.model, tuned, task, f"{TEXT}<end>")
    assert adapted.tokenizer.chat_template.endswith("<end>")
    Case(engine, task, tmp_path / "adapter", reference=adapted).start(f"{TEXT} [MASK]<end>")()


def test_a_tensor_that_no_adapter_changes_is_named_and_counts_against_agreement(bases, tmp_path):
    tuned = fine_tune(bases("opt"), tmp_path, "text-generation", scale=0.3, only="embed_positions")
    outcome = extract(tuned, bases("opt"), "--rank", 2, "--data", texts_file(tmp_path, 12))
    assert outcome.status == 3
    assert "No adapter can change model.decoder.embed_positions.weight" in outcome.err


def test_a_head_alone_keeps_its_labels_and_16_bits_are_no_change(engines, tmp_path):
    def to_bfloat16(model, _):
        model.config.id2label = dict(enumerate("abc"))
        model.bfloat16()

    engine, task = engines("bert"), "text-classification"
    tuned = fine_tune(engine.model, tmp_path, task, only="classifier", prepare=to_bfloat16)
    report = json.loads(extract(tuned, engine.model).ok)
    assert report["ranks"] == {} and report["parameters"] < 500
    served = engine.ask(task, TEXT, digest=engine.upload(tmp_path / "adapter"))
    expected = dict(zip("abc", Reference(tuned, task).classify(TEXT), strict=True))
    assert {item["label"]: item["score"] for item in served} == pytest.approx(expected, abs=0.01)


def test_data_chooses_ranks_on_other_texts_than_it_measures_on(bases, tmp_path, monkeypatch):
    made, make_batches = [], run.make_batches
    monkeypatch.setattr(run, "make_batches", lambda *given: made.append(make_batches(*given)) or made[0])
    monkeypatch.setattr(run, "GRAM_BYTES", 100_000)  # several passes, as for a large model
    base, task, data = bases("bert"), "token-classification", texts_file(tmp_path, 600)
    data.write_text(data.read_text() * 2)
    tuned = fine_tune(base, tmp_path, task, rank=64, id2label=dict(enumerate(["O", "B-X", "I-X"])))
    loose = json.loads(extract(tuned, base, "--data", data, "--agreement", 0.8).ok)
    report = json.loads(extract(tuned, base, "--data", data, "--agreement", 0.95, "--overwrite").ok)
    assert loose["parameters"] < report["parameters"] < report["model_parameters"]

    fitting, choosing, held_out = (
        [tuple(ids.tolist()) for batch in batches for ids in batch.inputs["input_ids"]]
        for batches in (made[0].fitting, made[0].choosing, made[0].held_out)
    )
    assert len({*fitting, *choosing, *held_out}) == len(fitting) + len(choosing) + len(held_out) == 600
    models = fresh_model(tuned, task), Reference(base, task, tmp_path / "adapter").model
    expected, actual = (
        model(input_ids=torch.tensor(held_out)).logits[:, 1:-1].argmax(-1) for model in models
    )
    tagged = (expected > 0) | (actual > 0)
    same = (expected == actual).float()
    assert report["predictions"] == same.numel() and not tagged.all()
    assert report["agreement"] == pytest.approx(float(same.mean()), abs=0.003)
    assert report["entity_agreement"] == pytest.approx(float(same[tagged].mean()), abs=0.003)


@pytest.mark.parametrize("problem", [None, "regression", "multi_label_classification"])
def test_a_missed_agreement_exits_3_and_the_adapter_is_kept(bases, tmp_path, problem):
    base = bases("llama")
    tuned = fine_tune(base, tmp_path, "text-classification", rank=64, scale=0.1, problem_type=problem)
    flags = ("--base", base, "--out", tmp_path / "adapter", "--rank", 1, "--data", texts_file(tmp_path, 90))
    outcome = Cli()("extract", tuned, *flags)
    assert outcome.status == 3
    assert "of 30 held-out predictions" in outcome.out and "short of 0.99" in outcome.err
    assert peft.LoraConfig.from_pretrained(tmp_path / "adapter").r == 1


@pytest.mark.parametrize("shape", [(24, 16), (16, 24)])
def test_factors_are_the_truncated_svd_and_activations_improve_on_it(shape):
    torch.manual_seed(0)
    start, change = torch.randn(shape), torch.randn(shape)
    difference = Difference(start + change, start, is_table=False)
    plain, (left, values, right) = factor(difference, 4), torch.linalg.svd(change)
    best = left[:, :4] * values[:4] @ right[:4]
    torch.testing.assert_close(plain.up.float() @ plain.down.float(), best, atol=0.01, rtol=0)

    x = torch.randn(500, shape[1]) * 0.5 ** torch.arange(shape[1])  # mostly in a few directions
    seen = Activations(difference)
    seen.record(torch.nn.Identity(), x, x @ difference.tuned.T)
    plain_error, weighted_error = (
        (x @ (change - own.up.float() @ own.down.float()).T).norm()
        for own in (plain, factor(difference, 4, seen))
    )
    assert weighted_error < plain_error / 3


def test_the_margin_is_a_binomial_test():
    assert predictions_needed(0.99) == 230
    assert [allowed_disagreements(count, 0.99) for count in (229, 230, 1000)] == [None, 0, 5]


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("distilbert", {}, "it is a distilbert model"),
        ("bert", {"num_hidden_layers": 3}, "it has 3 layers"),
        ("bert", {"intermediate_size": 96}, "has shape [96, 64]"),
    ],
)
def test_another_architecture_is_refused(bases, tmp_path, family, settings, cause):
    other = tiny_base(family, tmp_path / "other", **settings)
    error = extract(other, bases("bert")).error
    assert "does not descend from" in error and cause in error


def test_a_model_that_was_trained_separately_is_refused(bases, tmp_path):
    def start_again(model, _):
        model.load_state_dict(type(model)(model.config).state_dict())

    tuned = fine_tune(bases("bert"), tmp_path, "text-classification", prepare=start_again)
    error = extract(tuned, bases("bert")).error
    assert "does not descend from" in error and "cosine similarity" in error
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": 0}, "the same weights"),
        ({"scale": float("nan"), "only": "layer.1.output.dense"}, "NaN"),
        ({"hidden_act": "relu"}, "They differ in hidden_act"),
    ],
)
def test_a_change_that_no_adapter_holds_is_refused(bases, tmp_path, options, cause):
    assert cause in extract(fine_tune(bases("bert"), tmp_path, "fill-mask", **options), bases("bert")).error
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]


def test_wrong_flags_and_files_are_named(bases, tmp_path):
    base = bases("bert")
    tuned = fine_tune(base, tmp_path, "text-classification")
    assert "needs --data" in extract(tuned, base, "--agreement", 0.9).error
    assert "at most 1" in extract(tuned, base, "--agreement", 99).error
    assert "3 different texts" in extract(tuned, base, "--data", texts_file(tmp_path, 2)).error
    assert "no trained weights" in extract(tuned, base, "--task", "question-answering").error
    assert "does not exist" in extract(tmp_path / "absent", base).error
    assert "holds a model" in Cli()("extract", tuned, "--base", base, "--out", tuned, "--overwrite").error
    assert extract(tuned, base).ok
    assert "--overwrite" in extract(tuned, base).error
    (tuned / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load" in extract(tuned, base, "--overwrite").error


def test_an_upload_of_a_full_model_is_pointed_to_the_command():
    with pytest.raises(InvalidAdapter, match="`loramux extract`"):
        select(map(PurePosixPath, ["config.json", "model.safetensors"]))
