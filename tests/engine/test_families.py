"""The other families, packed or padded, against transformers and PEFT."""

import json
import shutil

import peft
import pytest
import transformers

from loramux.errors import InvalidAdapter, StartupError
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base, usual_targets
from tests.support.parity import TEXTS, Case, check_together, mixed_cases
from tests.support.reference import Reference

PACKED = ["albert", "xlm-roberta", "modernbert", "mistral", "qwen2", "qwen3"]
PADDED = ["t5", "mt5", "bart", "mpnet", "deberta-v2", "bloom", "falcon", "gemma2", "opt"]


@pytest.mark.parametrize("family", PACKED + PADDED)
def test_a_mixed_batch_matches_each_input_alone(engines, tmp_path, family):
    engine = engines(family)
    assert engine.base.packed == (family in PACKED)
    check_together(engine, mixed_cases(engine, family, tmp_path, ranks=(3, 8, 17)))


@pytest.mark.parametrize("family", ["t5", "bart", "gemma2"])
def test_padded_generations_that_join_late_or_are_preempted_change_nothing(engines, tmp_path, family):
    engine = engines(family, kernels="torch", max_batch_tokens=20, kv_page_tokens=4, kv_cache_bytes=500_000)
    check_together(engine, mixed_cases(engine, family, tmp_path, ranks=(3, 8, 17)))
    assert engine.engine.take_stats().kv_cache_usage_ratio == 0


@pytest.mark.parametrize("family", ["t5", "bart", "deberta-v2"])
def test_other_methods_on_a_padded_backbone(engines, tmp_path, family):
    engine = engines(family)
    targets = usual_targets(engine.model)
    table = "word_embeddings" if family == "deberta-v2" else "embed_tokens"
    configs = [
        peft.LoraConfig(r=4, target_modules=targets, use_dora=True),
        peft.LoraConfig(r=4, target_modules=[*targets, table]),
        peft.LoraConfig(r=4, target_modules="all-linear"),
        peft.IA3Config(target_modules=targets, feedforward_modules=[]),
    ]
    task = "text-classification" if family == "deberta-v2" else "text-generation"
    if task == "text-generation":
        configs += [
            peft.PromptTuningConfig(num_virtual_tokens=4),
            peft.PrefixTuningConfig(num_virtual_tokens=5),
        ]
    adapters = [
        make_adapter(engine.model, tmp_path / str(n), task, n, config=c) for n, c in enumerate(configs)
    ]
    check_together(engine, [Case(engine, task, adapter) for adapter in adapters], TEXTS[:2])


@pytest.mark.parametrize(
    ("family", "task", "batched", "unbatched"),
    [
        ("opt", "text-generation", "v_proj", "fc1"),
        ("deberta-v2", "text-classification", "value_proj", "key_proj"),
    ],
)
def test_adapters_that_share_a_pass_mix_with_those_that_need_their_own(
    engines, tmp_path, family, task, batched, unbatched
):
    engine = engines(family)
    configs = [peft.LoraConfig(r=4, target_modules=[name]) for name in (batched, unbatched) * 2]
    adapters = [
        make_adapter(engine.model, tmp_path / str(n), task, n, config=c) for n, c in enumerate(configs)
    ]
    check_together(engine, [Case(engine, task, adapter) for adapter in adapters], TEXTS[:2])


@pytest.mark.parametrize(("family", "reason"), [("mpnet", "not served on"), ("bart", "generation only")])
def test_prompt_tuning_for_a_padded_classifier_is_refused(engines, tmp_path, family, reason):
    engine = engines(family)
    config = peft.PromptTuningConfig(num_virtual_tokens=4)
    with pytest.raises(InvalidAdapter, match=reason):
        engine.upload(make_adapter(engine.model, tmp_path, config=config))


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
@pytest.mark.parametrize("family", PADDED)
def test_quantized_padded_answers_ignore_their_neighbours(engines, tmp_path, family, quantization):
    engine = engines(family, quantization=quantization)
    digests = [
        engine.upload(make_adapter(engine.model, tmp_path / str(seed), seed=seed)) for seed in range(2)
    ]
    alone = engine.ask("text-classification", TEXTS[1], digest=digests[0])
    with engine.paused():
        calls = [engine.start("text-classification", text, digest=d) for d in digests for text in TEXTS]
    scores = [[item["score"] for item in result] for result in (calls[1].result(), alone)]
    assert scores[0] == pytest.approx(scores[1], abs=2e-3)


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("gpt2", 4), ("llama", 8)])
def test_a_bitsandbytes_checkpoint_loads(bases, tmp_path, family, bits):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, f"load_in_{bits}bit": True}
    transformers.AutoModelForCausalLM.from_pretrained(
        bases(family), quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu"
    ).save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(bases(family)).save_pretrained(tmp_path / "base")
    adapter = make_adapter(bases(family), tmp_path / "adapter")
    with LocalEngine(tmp_path / "base", quantization="auto") as engine:
        assert engine.engine.info.quantization == {4: "nf4", 8: "int8"}[bits]
        assert "text-generation" in engine.engine.info.tasks
        if bits == 4:
            reference = Reference(tmp_path / "base", "text-classification", adapter, device_map="cpu")
            for module in reference.model.modules():  # Where it can, bitsandbytes would compute in bfloat16.
                module.support_avx512bf16_for_cpu = False
        else:
            reference = Reference(bases(family), "text-classification", adapter)
        Case(engine, "text-classification", adapter, reference=reference).check(1e-3 if bits == 4 else 0.05)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "pegasus"}, "encoder-decoders served are"),
        ({"model_type": "vit"}, "not a text-only encoder or decoder"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "trust_remote_code"),
        ({"quantization_config": {"quant_method": "hqq", "bits": 4}}, "quantized with hqq"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_reason(bases, tmp_path, change, reason):
    shutil.copytree(bases("bert"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.raises(StartupError, match=reason):
        LocalEngine(tmp_path)


def test_a_classifier_checkpoint_does_not_generate(tmp_path):
    base = tiny_base("bart", tmp_path, transformers.AutoModelForSequenceClassification)
    with LocalEngine(base) as engine:
        assert engine.engine.info.tasks == ("text-classification",)
        Case(engine, "text-classification").check()


def test_an_adapter_may_adapt_the_head_of_its_base(tmp_path):
    base = tiny_base("bert", tmp_path / "base", transformers.AutoModelForSequenceClassification)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    config = peft.LoraConfig(target_modules=["query", "classifier"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings | {"auto_mapping": None}))
    with LocalEngine(base) as engine:
        folders = [tmp_path / "adapter", None, make_adapter(base, tmp_path / "wider", labels=9)]
        cases = [Case(engine, "text-classification", folder) for folder in folders]
        engine.make_resident(case.digest for case in cases if case.digest)
        check_together(engine, cases, TEXTS[:2])
