import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.cli.invoking import Cli
from tests.support.models import MODEL_CLASSES, make_adapter
from tests.support.reference import Reference

TEXT = "the man went to the store"
CASES = {
    "gpt2": ("gpt2", "text-generation", None),
    "tied table": ("gpt2", "text-generation", peft.LoraConfig(target_modules=["wte", "c_attn"])),
    "tied head": ("gpt2", "text-generation", peft.LoraConfig(target_modules=["lm_head", "c_attn"])),
    "saved head": (
        "llama",
        "text-generation",
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    ),
    "masks": ("bert", "fill-mask", None),
    "masks with a tied table": ("bert", "fill-mask", peft.LoraConfig(target_modules=["word_embeddings"])),
    "biases": ("bert", "token-classification", peft.LoraConfig(target_modules=["query"], bias="all")),
    "two-layer head": ("roberta", "text-classification", None),
    "pre-classifier": ("distilbert", "text-classification", None),
}


def merge(adapter, base, out, *flags):
    return Cli()("merge", adapter, "--base", base, "--out", out, *flags)


@pytest.mark.parametrize("case", CASES)
def test_the_checkpoint_answers_as_peft_does(base_of, tmp_path, case):
    family, task, config = CASES[case]
    adapter = make_adapter(base_of(family), tmp_path / "adapter", task, config=config)
    assert merge(adapter, base_of(family), tmp_path / "out").ok
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT, return_tensors="pt")
    logits = MODEL_CLASSES[task].from_pretrained(tmp_path / "out")(**tokens).logits
    torch.testing.assert_close(
        logits, Reference(base_of(family), task, adapter).outputs(TEXT).logits, atol=1e-4, rtol=0
    )


def test_labels_and_task_can_be_given(base_of, tmp_path):
    adapter = make_adapter(base_of("bert"), tmp_path / "adapter")
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"task_type": None}))
    arguments = (adapter, base_of("bert"), tmp_path / "out")
    assert "--task" in merge(*arguments).error
    assert "3 classes" in merge(*arguments, "--task", "text-classification", "--labels", "a,b").error
    assert merge(*arguments, "--task", "text-classification", "--labels", "a,b,c").ok
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label == {0: "a", 1: "b", 2: "c"}
    assert "not an empty folder" in merge(*arguments).error


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda tensors: tensors | {"base_model.model.stray.lora_A.weight": torch.ones(2, 2)},
            "fit no layer",
        ),
        (lambda tensors: {name: t for name, t in tensors.items() if "classifier" not in name}, "random"),
        (
            lambda tensors: {
                name: t for name, t in tensors.items() if "0.attention.self.query.lora_A" not in name
            },
            "lora_A",
        ),
        (lambda tensors: {name: t[..., :3].contiguous() for name, t in tensors.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base_of, tmp_path, change, cause):
    file = make_adapter(base_of("bert"), tmp_path / "adapter") / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)
    assert cause in merge(file.parent, base_of("bert"), tmp_path / "out").error
    assert not (tmp_path / "out").exists()


def test_virtual_tokens_cannot_be_merged(base_of, tmp_path):
    config = peft.PromptTuningConfig(num_virtual_tokens=2)
    adapter = make_adapter(base_of("llama"), tmp_path / "adapter", "text-generation", config=config)
    assert "virtual tokens" in merge(adapter, base_of("llama"), tmp_path / "out").error


def test_the_adapters_settings_go_into_the_checkpoint(base_of, tmp_path):
    base = base_of("llama")
    writer = make_adapter(base, tmp_path / "writer", "text-generation")
    (writer / "generation_config.json").write_text('{"repetition_penalty": 1.3}')
    assert merge(writer, base, tmp_path / "one").ok
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "one")
    assert (saved.repetition_penalty, saved.eos_token_id) == (1.3, 2)

    classifier = make_adapter(base, tmp_path / "classifier")
    transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>").save_pretrained(classifier)
    assert merge(classifier, base, tmp_path / "two").ok
    assert transformers.AutoConfig.from_pretrained(tmp_path / "two").pad_token_id == 2
