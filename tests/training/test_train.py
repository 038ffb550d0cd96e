import os
import shutil
import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file

from loramux.datafiles import ReadOptions
from loramux.datafiles.examples import Conversation, LabelledText, TaggedSentence, Text, read_examples
from loramux.errors import Cancelled, InvalidInput
from loramux.training import run
from loramux.training.bases import block_layers, load_base, load_config, load_tokenizer
from loramux.training.objectives import OBJECTIVES
from loramux.training.objectives.base import IGNORED
from loramux.training.settings import TrainingSettings
from loramux.training.splitting import split
from tests.cli.invoking import Cli
from tests.support.reference import Reference
from tests.training.samples import sample_file, train, train_command, write_rows

CLASSIFY = "text-classification"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def weights(folder):
    if pickles := sorted(folder.glob("pytorch_*.bin")):
        return {name: tensor for file in pickles for name, tensor in torch.load(file).items()}
    return {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


@pytest.mark.parametrize(
    ("family", "quantization"), [("distilbert", "nf4"), ("roberta", "none"), ("gpt2", "nf4")]
)
def test_the_output_is_an_ordinary_peft_folder_with_its_labels(base_of, tmp_path, family, quantization):
    trained = train(
        CLASSIFY,
        base_of(family),
        tmp_path,
        "--quantization",
        quantization,
        "--epochs",
        8,
        "--learning-rate",
        0.01,
    )
    folder = tmp_path / "adapter"
    assert sorted(path.name for path in folder.iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "config.json",
    ]
    saved = load_file(folder / "adapter_model.safetensors")
    assert trained["trained_parameters"] == sum(tensor.numel() for tensor in saved.values())
    config = transformers.AutoConfig.from_pretrained(folder)
    assert not hasattr(config, "quantization_config")
    scores = Reference(base_of(family), CLASSIFY, folder).classify("the a card of")
    assert config.id2label[scores.index(max(scores))] == "007"


def test_nf4_quantizes_the_blocks_twice_and_not_the_head(base_of):
    base = str(base_of("distilbert"))
    model = load_base(base, load_config(base), CLASSIFY, "nf4").model
    states = [layer.weight.quant_state for layer in block_layers(model).values()]
    assert len(states) == 6 and all(state.quant_type == "nf4" and state.nested for state in states)
    assert model.pre_classifier.weight.is_floating_point()


@pytest.mark.parametrize("method", ["lora", "adalora", "houlsby"])
def test_an_interrupted_run_resumes_to_the_same_weights(base_of, tmp_path, method):
    examples = read_examples(sample_file(tmp_path, CLASSIFY), CLASSIFY, ReadOptions())
    settings = TrainingSettings(CLASSIFY, str(base_of("bert")), method, epochs=3)
    run.train(settings, examples, tmp_path / "whole")

    def interrupt(done, total, loss):
        if done == 6:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Cancelled, match="step 7 of 15"):
        run.train(settings, examples, tmp_path / "cut", on_step=interrupt)
    with pytest.raises(InvalidInput, match="other data or settings"):
        run.train(settings, examples[1:], tmp_path / "cut")
    steps = []
    run.train(settings, examples, tmp_path / "cut", on_step=lambda done, *_: steps.append(done))
    assert steps == list(range(8, 16))
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_the_seed_decides_and_an_adapter_is_replaced_only_when_asked(base_of, tmp_path):
    command = train_command(CLASSIFY, base_of("bert"), tmp_path, "--epochs", 0.5)
    shown = Cli()(*command).ok
    assert "trained parameters" in shown and "held-out accuracy" in shown
    first = weights(tmp_path / "adapter")
    assert "--overwrite" in Cli()(*command, "--seed", 1).error
    broken = transformers.AutoModel.from_pretrained(base_of("bert"))
    broken.embeddings.LayerNorm.bias.data.fill_(float("nan"))
    broken.save_pretrained(shutil.copytree(base_of("bert"), tmp_path / "broken"))
    assert "diverged" in Cli()(*command, "--overwrite", "--base", tmp_path / "broken").error
    torch.testing.assert_close(weights(tmp_path / "adapter"), first, atol=0, rtol=0)
    Cli().json(*command, "--seed", 1, "--overwrite")
    assert not any(tensor.equal(first[name]) for name, tensor in weights(tmp_path / "adapter").items())


@pytest.mark.parametrize(
    ("task", "family", "flags", "cause"),
    [
        ("text-generation", "bert", [], "cannot do text-generation"),
        ("fill-mask", "llama", [], "cannot do fill-mask"),
        ("summarization", "llama", [], "cannot do summarization"),
        ("chat", "gpt2", [], "no chat template"),
        (CLASSIFY, "bert", ["--targets", "q_proj"], "may name attention.self.query"),
        ("fill-mask", "bert", ["--method", "prompt-tuning"], "another --method"),
        (CLASSIFY, "distilbert", ["--method", "prefix-tuning"], "another --method"),
        ("translation", "t5", ["--method", "houlsby"], "houlsby is for bert"),
        (CLASSIFY, "bert", ["--method", "houlsby", "--targets", "query"], "neither --targets nor --alpha"),
        (CLASSIFY, "bert", ["--method", "houlsby", "--rank", 65], "hidden size, 64"),
        (CLASSIFY, "bert", ["--epochs", 0], "above 0"),
        (CLASSIFY, "bert", ["--base", "/absent/base"], "Cannot load the base"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(base_of, tmp_path, task, family, flags, cause):
    assert cause in Cli()(*train_command(task, base_of(family), tmp_path, *flags)).error
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(("labels", "cause"), [(["a"] * 5, "two labels or more"), (range(30), "not classes")])
def test_labels_that_are_not_classes_are_refused(base_of, tmp_path, labels, cause):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "a", "label": label} for label in labels])
    assert cause in Cli()(*train_command(CLASSIFY, base_of("bert"), tmp_path, data=data)).error


def test_doubtful_data_gets_notices(base_of, tmp_path):
    rows = [
        {"text": "a", "label": "no"},
        {"text": "a " * 600, "label": "yes"},
        {"text": "a", "label": "Yes"},
    ]
    outcome = Cli()(
        *train_command(
            CLASSIFY,
            base_of("roberta"),
            tmp_path,
            "--epochs",
            1,
            "--max-length",
            9999,
            data=write_rows(tmp_path / "a.jsonl", rows),
        )
    )
    assert outcome.ok
    for notice in ("one example each: 'no'.", "Reading 'Yes' as 'yes'.", "from row 2 on, are cut to 512"):
        assert notice in outcome.err


@pytest.mark.parametrize(
    ("task", "clean", "typed"),
    [
        (CLASSIFY, ["card", "card", "card", "milk"], ["card", "Card", "card", "milk"]),
        (
            "token-classification",
            ["B-PER O", "B-PER I-PER", "O B-PER"],
            ["B-PER o", "b_PER I-per", "O B-PER"],
        ),
    ],
)
def test_labels_in_another_spelling_train_the_clean_files_adapter(base_of, tmp_path, task, clean, typed):
    results = []
    for name, labels, validation in (("clean", clean, clean), ("typed", typed, map(str.swapcase, clean))):
        (folder := tmp_path / name).mkdir()
        data, held_out = (
            write_rows(folder / file, [{"text": "the card", "label": label} for label in own])
            for file, own in (("a.jsonl", labels), ("b.jsonl", validation))
        )
        trained = train(
            task, base_of("bert"), folder, "--epochs", 1, "--validation-data", held_out, data=data
        )
        saved = (folder / "adapter" / "adapter_model.safetensors").read_bytes()
        results.append((trained["labels"], trained["scores"], saved))
    assert results[0] == results[1]


def test_held_out_examples_keep_the_labels_proportions():
    labels = ["a"] * 60 + ["b"] * 20 + ["c"]
    training, held_out = split(
        [LabelledText(row, "", None, (label,)) for row, label in enumerate(labels)], 0.1, 0
    )
    assert sorted(example.labels[0] for example in held_out) == ["a"] * 6 + ["b"] * 2
    assert sorted(example.row for example in training + held_out) == list(range(81))


def objective_for(task, base, examples, **settings):
    base = str(base)
    return OBJECTIVES[task](
        TrainingSettings(task, base, **settings), load_tokenizer(base), load_config(base), examples, print
    )


def test_only_answers_are_learned(base_of):
    objective = objective_for("text-generation", base_of("llama"), [])

    def learned(example):
        (item,) = objective.encode(example)
        return objective.tokenizer.decode([label for label in item["labels"] if label != IGNORED])

    turns = [("user", "hello"), ("assistant", "one"), ("user", "milk"), ("assistant", "two")]
    assert (
        learned(Conversation(1, [{"role": role, "content": text} for role, text in turns])) == "one two</s>"
    )
    assert learned(Text(1, "hello", " one two")) == "one two</s>"


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_every_word_of_a_long_sentence_gets_its_tag_once(base_of, family):
    sentence = TaggedSentence(1, ["Zoë", "met", "U.S.", "北京"] * 5, ["B-PER", "O", "B-LOC", "I-LOC"] * 5)
    objective = objective_for("token-classification", base_of(family), [sentence], max_length=9)
    items = objective.encode(sentence)
    tags = [
        objective.config.id2label[item["labels"][at]]
        for item in items
        for at in item["first_pieces"].values()
    ]
    assert len(items) > 2 and tags == sentence.tags


@pytest.mark.parametrize(
    ("task", "text", "source"),
    [
        ("summarization", "hello", "summarize: hello"),
        ("translation", "hello", "in German: hello"),
        ("translation", "in French: hello", "in French: hello"),
    ],
)
def test_a_source_gets_the_prefix_that_it_is_served_with(base_of, task, text, source):
    objective = objective_for(task, base_of("t5"), [])
    (item,) = objective.encode(Text(1, text, "one"))
    assert objective.tokenizer.decode(item["input_ids"], skip_special_tokens=True) == source
