"""Mixed traffic gets what transformers and PEFT give each input alone."""

import peft
import pytest
import torch
import transformers

from loramux.engine.kernels.cpu import blocks
from loramux.engine.kernels.cpu import library as kernels
from loramux.engine.models.packed import PackedBackbone
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base
from tests.support.parity import TEXTS, Case, check_together, mixed_cases, tasks_of
from tests.support.reference import Reference

FAMILIES = ["bert", "distilbert", "roberta", "gpt2", "llama"]
BUILDS = ["torch", *kernels.available()]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_step_mixes_tenants_ranks_heads_tasks_and_the_bare_base(engines, tmp_path, family, build):
    engine = engines(family, kernels=build, max_batch_tokens=4096)
    cases = mixed_cases(engine, family, tmp_path)
    engine.engine.take_stats()
    check_together(engine, cases)
    seen = engine.engine.take_stats().observations
    assert (seen["batch_requests"][0], seen["batch_adapters"][0]) == (len(cases) * len(TEXTS), len(cases) - 1)


@pytest.mark.parametrize("build", ["torch", "auto"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_chunked_prompts_and_preemption_change_nothing(engines, tmp_path, family, build):
    engine = engines(
        family, kernels=build, max_batch_tokens=23, kv_page_tokens=4, kv_cache_bytes=220_000, max_sequences=6
    )
    check_together(engine, mixed_cases(engine, family, tmp_path))
    assert engine.engine.take_stats().kv_cache_usage_ratio == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_nf4_matches_peft_on_a_bitsandbytes_base(engines, tmp_path, family):
    engine = engines(family, quantization="nf4")
    heads = [
        "pooler",
        "cls",
        "classifier",
        "pre_classifier",
        "score",
        "lm_head",
        "vocab_transform",
        "vocab_projector",
    ]
    cases = []
    for task in tasks_of(family):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=[*heads, "bert.pooler"],
        )
        adapter = make_adapter(engine.model, tmp_path / task, task)
        reference = Reference(engine.model, task, adapter, quantization_config=config, device_map="cpu")
        quantized = [module for module in reference.model.modules() if type(module).__name__ == "Linear4bit"]
        assert quantized
        for module in quantized:  # Where it can, bitsandbytes would compute in bfloat16.
            module.support_avx512bf16_for_cpu = False
        cases.append(Case(engine, task, adapter, reference=reference))
    check_together(engine, cases, tolerance=1e-3)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_int8_stays_close_and_ignores_neighbours(engines, tmp_path, family, build):
    engine = engines(family, quantization="int8", kernels=build)
    adapters = [make_adapter(engine.model, tmp_path / str(seed), seed=seed) for seed in range(3)]
    cases = [Case(engine, "text-classification", adapter) for adapter in adapters]
    check_together(engine, cases, tolerance=0.05)

    alone = engine.ask("text-classification", TEXTS[0], digest=cases[0].digest)
    with engine.paused():
        calls = [
            engine.start("text-classification", text, digest=case.digest) for case in cases for text in TEXTS
        ]
    assert [item["score"] for item in calls[0].result()] == pytest.approx(
        [item["score"] for item in alone], abs=2e-3
    )


@pytest.mark.parametrize("build", list(kernels.available()))
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_the_fused_decoder_matches_the_models_own_layers(engines, tmp_path, family, build, monkeypatch):
    engine = engines(family, quantization="int8", kernels=build, max_batch_tokens=4096)
    configs = [
        peft.LoraConfig(r=5, target_modules="all-linear"),
        peft.PrefixTuningConfig(num_virtual_tokens=3),
        peft.LoraConfig(r=5, target_modules="all-linear", use_dora=True, bias="all"),
        peft.IA3Config(target_modules="all-linear", feedforward_modules=r".*mlp\..*"),
    ]
    folders = [
        make_adapter(engine.model, tmp_path / str(n), "text-generation", config=c)
        for n, c in enumerate(configs)
    ]
    digests = [None, *map(engine.upload, folders)]
    fused_rows, plan = [], blocks.CpuBlocks.plan
    monkeypatch.setattr(blocks.CpuBlocks, "plan", lambda *a: fused_rows.append(len(a[1].lengths)) or plan(*a))

    def logprobs(tenant):
        options = {"max_new_tokens": 4, "prompt_logprobs": True, "logit_bias": {70: 100}, "tenant": tenant}
        with engine.paused():
            calls = [
                engine.start("text-generation", t, digest=d, **options) for d in digests for t in TEXTS[:2]
            ]
        results = [call.result()[0] for call in calls]
        return torch.tensor(
            [token.logprob for result in results for token in result.prompt[1:] + result.tokens]
        )

    fused = logprobs("a")
    assert fused_rows == [2 * len(digests)] * 4  # No method takes a sequence off the fused path.
    monkeypatch.setattr(PackedBackbone, "_fusable", lambda *_: False)
    difference = (fused - logprobs("b")).abs()
    # The last digit of a sum can tip the rounding of an input to 8 bits, and that shows in a few tokens.
    assert difference.median() < 1e-5 and difference.max() < 0.05


def scores_in(result):
    return [x for item in result for x in ([item["score"]] if isinstance(item, dict) else scores_in(item))]


@pytest.mark.parametrize("build", list(kernels.available()))
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bert", {"hidden_size": 66, "num_attention_heads": 3, "intermediate_size": 101}),
        ("roberta", {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 300}),
        ("distilbert", {}),
    ],
)
def test_the_fused_encoder_matches_the_models_own_layers(tmp_path, family, sizes, build, monkeypatch):
    base = tiny_base(family, tmp_path / "base", **sizes)
    mask = transformers.AutoTokenizer.from_pretrained(base).mask_token
    texts = [text.replace("[MASK]", mask) for text in TEXTS]
    lora = peft.LoraConfig(r=5, target_modules=r".*layer\..*(query|key|value|dense|_lin|lin\d)")
    width = transformers.AutoConfig.from_pretrained(base).hidden_size
    prompt = peft.PromptTuningConfig(num_virtual_tokens=3, token_dim=width, num_attention_heads=1)
    every_token = {"aggregation_strategy": "none", "ignore_labels": []}
    asked = [
        ("fill-mask", None, {}),
        ("text-classification", lora, {}),
        ("text-classification", prompt, {}),
        ("token-classification", lora, every_token),
    ]
    folders = [
        c and make_adapter(base, tmp_path / str(n), t, n, config=c) for n, (t, c, _) in enumerate(asked)
    ]

    def scores(engine):
        digests = [folder and engine.upload(folder) for folder in folders]
        jobs = [
            (task, text, d, more) for (task, _, more), d in zip(asked, digests, strict=True) for text in texts
        ]
        with engine.paused():
            calls = [engine.start(task, text, digest=d, **more) for task, text, d, more in jobs]
        together = [torch.tensor(scores_in(call.result())) for call in calls]
        for (task, text, digest, more), expected in zip(jobs, together, strict=True):
            alone = scores_in(engine.ask(task, text, digest=digest, **more))
            assert alone == pytest.approx(expected.tolist(), abs=5e-3)
        return together

    group_counts, split = [], blocks.split_into_groups
    monkeypatch.setattr(
        blocks, "split_into_groups", lambda *a: group_counts.append(len(split(*a)) - 1) or split(*a)
    )
    settings = {"quantization": "int8", "kernels": build, "threads": 2, "max_batch_tokens": 4096}
    with LocalEngine(base, **settings) as engine:
        fused = scores(engine)
    assert min(group_counts) == 1 and max(group_counts) > 2
    monkeypatch.setattr(PackedBackbone, "_fusable", lambda *_: False)
    with LocalEngine(base, **settings) as engine:
        worst = torch.stack([(a - b).abs().max() for a, b in zip(fused, scores(engine), strict=True)])
    # Where the last digit of a sum tips the rounding of an input to 8 bits, that shows in all of that text.
    assert worst.quantile(0.75) < 1e-5 and worst.max() < 0.01


@pytest.mark.parametrize(
    ("family", "task", "model_class"),
    [
        ("bert", "token-classification", transformers.AutoModelForTokenClassification),
        ("distilbert", "text-classification", transformers.AutoModelForSequenceClassification),
        ("gpt2", "text-classification", transformers.AutoModelForSequenceClassification),
    ],
)
def test_a_fine_tuned_base_serves_its_own_head(tmp_path, family, task, model_class):
    base = tiny_base(family, tmp_path / "base", model_class, num_labels=5, tie_word_embeddings=False)
    with LocalEngine(base) as engine:
        assert [name for name in engine.engine.info.tasks if name in tasks_of(family)] == [task]
        assert engine.engine.info.labels == tuple(f"LABEL_{index}" for index in range(5))
        check_together(
            engine,
            [Case(engine, task), Case(engine, task, make_adapter(base, tmp_path / "a", task, labels=5))],
        )


def test_special_tokens_in_the_text_are_read_as_transformers_reads_them(engines, tmp_path):
    for family, text in [
        ("gpt2", "one <|endoftext|> two<|endoftext|>"),
        ("roberta", "one <pad> two"),
        ("llama", "one<pad>"),
    ]:
        engine = engines(family)
        case = Case(engine, "text-classification", make_adapter(engine.model, tmp_path / family))
        check_together(engine, [case], [text, *TEXTS])


def test_a_checkpoint_in_16_bits_is_served_in_32(bases, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(bases("llama"), dtype=torch.bfloat16).save_pretrained(
        tmp_path
    )
    transformers.AutoTokenizer.from_pretrained(bases("llama")).save_pretrained(tmp_path)
    with LocalEngine(tmp_path) as engine:
        Case(engine, "text-generation").check()
