"""A base split among worker processes on gloo, against transformers and PEFT."""

import random

import peft
import psutil
import pytest
import transformers

from loramux import errors
from tests.support.engines import LocalEngine, wait_until
from tests.support.methods import configs
from tests.support.models import make_adapter, tiny_base
from tests.support.parity import TEXTS, Case, check_together, generation_error, mixed_cases
from tests.support.prequantized import RECORDED, from_gptqmodel
from tests.support.reference import Reference
from tests.support.server import listening_addresses

TASK = "text-generation"
THIRDS = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 192}
large = pytest.mark.large


def all_linear(base, folder, **options):
    return make_adapter(base, folder, TASK, config=peft.LoraConfig(target_modules="all-linear", **options))


@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", "auto"), ("gpt2", "auto"), pytest.param("gpt2", "torch", marks=large)]
)
def test_every_method_shares_a_batch(tmp_path, family, kernels):
    base = tiny_base(family, tmp_path / "base", **{"attention_bias": True} if family == "llama" else {})
    found = configs(family, base, TASK)
    for same_when_run in ("rslora", "patterns", "regex", "bias-lora-only", "adalora", "prefix-projected"):
        del found[same_when_run]
    found["all-dora"] = peft.LoraConfig(target_modules="all-linear", use_dora=True)
    with LocalEngine(base, tensor_parallel=2, kernels=kernels) as engine:
        cases = [
            Case(engine, TASK, make_adapter(base, tmp_path / name, TASK, seed, config=config), new_tokens=3)
            for seed, (name, config) in enumerate(found.items())
        ]
        check_together(engine, cases, TEXTS[:1])


@pytest.mark.parametrize(
    "family", ["qwen3", *(pytest.param(one, marks=large) for one in ("mistral", "qwen2"))]
)
def test_three_workers_serve_every_task_from_a_third_of_the_layers_each(tmp_path, family):
    base = tiny_base(family, tmp_path / "base", **THIRDS)
    model = transformers.AutoModel.from_pretrained(base)
    layer_bytes = sum(one.nbytes for name, one in model.named_parameters() if "_proj" in name)
    with LocalEngine(base, tensor_parallel=3) as engine:
        assert engine.engine.info.shard_bytes == pytest.approx([layer_bytes / 3] * 3, rel=0.1)
        check_together(engine, mixed_cases(engine, family, tmp_path, ranks=(1, 36, 5)), TEXTS[1:3])


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_quantizing_shards_costs_no_more_than_quantizing_the_whole(tmp_path, quantization):
    base = tiny_base("llama", tmp_path / "base", hidden_size=128)
    adapter = all_linear(base, tmp_path / "dora", use_dora=True)
    reference, found = Reference(base, TASK, adapter), []
    for workers in (1, 2):
        with LocalEngine(base, tensor_parallel=workers, quantization=quantization) as engine:
            assert engine.engine.info.quantization == quantization
            options = {"digest": engine.upload(adapter), "max_new_tokens": 8}
            found.append(
                sum(generation_error(engine.ask(TASK, text, **options), reference, text) for text in TEXTS)
            )
    assert found[1] < 1.5 * found[0]


@pytest.mark.parametrize(
    "form", ["gptq-act-order", *(pytest.param(one, marks=large) for one in ("gptq", "gptq-mixed", "awq"))]
)
def test_a_quantized_checkpoint_keeps_its_codes(tmp_path, form):
    quantized, dense = from_gptqmodel(RECORDED / form, tmp_path)
    with LocalEngine(quantized, tensor_parallel=2, quantization="auto") as engine:
        for adapter in (None, all_linear(dense, tmp_path / "dora", use_dora=True)):
            result = engine.ask(TASK, TEXTS[0], digest=adapter and engine.upload(adapter), max_new_tokens=4)
            assert generation_error(result, Reference(dense, TASK, adapter), TEXTS[0]) < 1e-4


def test_a_checkpoint_from_bitsandbytes_keeps_its_codes(tmp_path):
    base, saved = tiny_base("llama", tmp_path / "base", hidden_size=128), tmp_path / "nf4"
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4).save_pretrained(saved)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(saved)
    found = []
    for workers in (1, 2):
        with LocalEngine(saved, tensor_parallel=workers, quantization="auto") as engine:
            [result] = engine.ask(TASK, TEXTS[0], max_new_tokens=4)
            found.append([token.logprob for token in result.tokens])
    assert found[1] == pytest.approx(found[0], abs=1e-4)


def test_answers_are_equal_alone_together_cached_and_after_eviction(bases, tmp_path):
    base, draw = bases("llama"), random.Random(0)
    folders = [
        make_adapter(
            base, tmp_path / str(seed), TASK, seed, config=peft.LoraConfig(target_modules="all-linear")
        )
        for seed in range(3)
    ]
    ways = [{}, {"temperature": 0.8, "seed": 1}, {"num_beams": 3}] * 3
    prompts = [[draw.randrange(5, 300) for _ in range(draw.randint(20, 90))] for _ in ways]
    room = (folders[0] / "adapter_model.safetensors").stat().st_size
    settings = {"quantization": "int8", "max_batch_tokens": 40, "adapter_cache_bytes": room}
    with LocalEngine(base, tensor_parallel=2, **settings) as engine:
        digests = list(map(engine.upload, folders))

        def start(n, tenant):
            return engine.start(
                TASK, prompts[n], digest=digests[n // 3], tenant=tenant, max_new_tokens=4, **ways[n]
            )

        alone = [start(n, "alone").result() for n in range(len(ways))]
        for cached in (False, True):
            with engine.paused():
                calls = [start(n, "together") for n in range(len(ways))]
            done = [call.done() for call in calls]
            assert [one.results[0] for one in done] == alone
            assert all(bool(one.cached_tokens) == cached for one in done)
        assert engine.engine.take_stats().adapters_resident < 3


@pytest.mark.parametrize(
    ("family", "sizes", "reason"),
    [
        ("llama", THIRDS, "6 heads, 3 KV heads .* among 2 devices. `tensor_parallel` may be 1, 3.$"),
        ("bert", {}, "a bert model, and `tensor_parallel` splits only llama"),
    ],
)
def test_a_base_that_cannot_be_split_is_refused_with_what_would_do(tmp_path, family, sizes, reason):
    with pytest.raises(errors.StartupError, match=reason):
        LocalEngine(tiny_base(family, tmp_path, **sizes), tensor_parallel=2)


def test_workers_listen_on_loopback_and_the_death_of_one_fails_every_caller(tmp_path):
    with LocalEngine(tiny_base("llama", tmp_path, **THIRDS), tensor_parallel=3) as engine:
        workers = [psutil.Process(worker.pid) for worker in engine.workers]
        assert {host for host, _ in listening_addresses(workers)} == {"127.0.0.1"}
        calls = [
            engine.start(TASK, text, max_new_tokens=3000, ignore_eos=True, stream=True) for text in TEXTS
        ]
        calls[0].next_event()
        workers[0].kill()
        for call in calls:
            with pytest.raises(errors.Unavailable, match="being replaced"):
                call.done()
        with pytest.raises(Exception, match="being replaced"):
            engine.engine.check_health()
    wait_until(lambda: not any(worker.is_alive() for worker in engine.workers))


@large
def test_each_of_three_workers_holds_a_third_of_a_published_models_layers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModel.from_pretrained(name, dtype="float32")
    layer_bytes = sum(one.nbytes for name, one in model.named_parameters() if "_proj" in name)
    with LocalEngine(name, tensor_parallel=3) as engine:
        assert engine.engine.info.shard_bytes == pytest.approx([layer_bytes / 3] * 3, rel=0.02)
