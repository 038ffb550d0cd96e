"""compressed-tensors, GPTQ and AWQ checkpoints, against PEFT on the weights that their libraries dequantize."""

import os
import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from loramux.errors import StartupError
from tests.engine.test_more_decoders import MULTIMODAL, saved
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter, tiny_base
from tests.support.parity import TEXTS, Case, generation_error
from tests.support.prequantized import (
    RECORDED,
    WEIGHTS,
    compress,
    edit_config,
    from_gptqmodel,
    in_16_bits,
    save_tensors,
)
from tests.support.reference import Reference

GPTQMODEL_FORMS = ["gptq", "gptq-act-order", "gptq-v2", "gptq-mixed", "awq"]
LAYER = "model.layers.0.self_attn.q_proj"


def scheme(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": weights}


SCHEMES = {
    **{
        preset: {preset: ["Linear"]}
        for preset in ("W4A16", "W4A16_ASYM", "W8A8", "W8A16", "FP8", "FP8_DYNAMIC")
    },
    "FP8-blocks": {"a": scheme(num_bits=8, type="float", strategy="block", block_structure=[32, 64])},
    "mixed": {
        "a": scheme(["re:.*mlp"], num_bits=4, group_size=64),
        "b": scheme(num_bits=8, strategy="channel"),
    },
}
NEAR_REPEATS = ("W4A16_ASYM", "W8A16", "FP8_DYNAMIC")  # of what other tests here cover


def check(quantized, dense, folder, method, dora=False):
    """The bare base and adapters in one batch, and the size."""
    task = "text-generation"
    has_experts = any(".experts." in key for key in load_file(dense / WEIGHTS))
    targets = ["q_proj", "v_proj", "o_proj"] if has_experts else "all-linear"
    config = peft.LoraConfig(r=4, target_modules=targets, use_dora=dora)
    adapters = [None, make_adapter(dense, folder / "lora", task, config=config)]
    with LocalEngine(quantized, quantization="auto") as engine:
        info = engine.engine.info
        assert info.quantization == method
        assert info.weight_bytes == pytest.approx((quantized / WEIGHTS).stat().st_size, rel=0.15)
        digests = [adapter and engine.upload(adapter) for adapter in adapters]
        with engine.paused():
            calls = [engine.start(task, TEXTS[0], digest=digest, max_new_tokens=4) for digest in digests]
        for adapter, call in zip(adapters, calls, strict=True):
            assert generation_error(call.result(), Reference(dense, task, adapter), TEXTS[0]) < 1e-4


@pytest.fixture(scope="module")
def wide_base(tmp_path_factory):
    """The presets have groups of 128."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    return in_16_bits(tiny_base("qwen2", tmp_path_factory.mktemp("wide"), **sizes))


@pytest.fixture
def gptq(tmp_path):
    return from_gptqmodel(RECORDED / "gptq", tmp_path)[0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] * (name in NEAR_REPEATS)) for name in SCHEMES]
)
def test_compressed_tensors(wide_base, tmp_path, name):
    check(*compress(wide_base, tmp_path, SCHEMES[name]), tmp_path, "compressed-tensors")


@pytest.mark.large
@pytest.mark.parametrize("name", ["W4A16", "W8A8", "FP8"])
def test_the_reference_is_what_transformers_dequantizes(wide_base, tmp_path, name):
    quantized, dense = compress(wide_base, tmp_path, SCHEMES[name])
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = load(quantized, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    ids = torch.arange(20)[None]
    assert torch.equal(theirs(ids).logits, load(dense)(ids).logits)


@pytest.mark.parametrize("form", GPTQMODEL_FORMS)
def test_gptq_and_awq(tmp_path, form):
    check(*from_gptqmodel(RECORDED / form, tmp_path), tmp_path, form.split("-")[0], dora=form == "gptq-v2")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_keep_their_codes(tmp_path, family):
    base = in_16_bits(tiny_base(family, tmp_path / "base"))
    groups = {"a": scheme(num_bits=4, group_size=32, symmetric=False)}
    check(*compress(base, tmp_path, groups), tmp_path, "compressed-tensors")


def test_a_quantized_output_layer_keeps_its_codes(wide_base, tmp_path):
    check(*compress(wide_base, tmp_path, SCHEMES["W4A16"], ["re:.*embed"]), tmp_path, "compressed-tensors")


@pytest.mark.large
def test_an_encoder_in_shards_classifies_and_fills_masks(bases, tmp_path):
    quantized, dense = compress(bases("bert"), tmp_path, SCHEMES["W8A8"], ["re:.*embed"])
    tensors = load_file(quantized / WEIGHTS)
    shards = {key: f"model-{n % 2}.safetensors" for n, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_tensors(quantized, {key: one for key, one in tensors.items() if shards[key] == shard})
        (quantized / WEIGHTS).rename(quantized / shard)
    with LocalEngine(quantized, quantization="auto") as engine:
        for task, adapter in {
            "fill-mask": None,
            "text-classification": make_adapter(dense, tmp_path / "a"),
        }.items():
            Case(engine, task, adapter, reference=Reference(dense, task, adapter)).check()


@pytest.mark.large
@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_inside_a_multimodal_checkpoint(tmp_path, family):
    base = saved(tmp_path / "base", family, transformers.AutoModelForImageTextToText, **MULTIMODAL[family])
    ignore = ["re:.*(lm_head|embed|vision|visual|projector)"]
    quantized, dense = compress(in_16_bits(base), tmp_path, {"a": scheme(num_bits=4, group_size=16)}, ignore)
    results = []
    for model, quantization in ((quantized, "auto"), (dense, "none")):
        with LocalEngine(model, quantization=quantization) as engine:
            (result,) = engine.ask("text-generation", TEXTS[0], max_new_tokens=4)
        results.append([(token.id, token.logprob) for token in result.tokens])
    torch.testing.assert_close(*map(torch.tensor, results), rtol=0, atol=1e-4)


@pytest.mark.parametrize("quantization", ["none", "int8", "nf4"])
def test_a_setting_that_conflicts_with_the_checkpoint_is_refused(gptq, quantization):
    with pytest.raises(
        StartupError, match=f"already quantized with gptq.*`quantization: {quantization}`.*auto"
    ):
        LocalEngine(gptq, quantization=quantization)


def compressed(**settings):
    usual = {"format": "pack-quantized", "config_groups": SCHEMES["W4A16"]}
    return {"quant_method": "compressed-tensors"} | usual | settings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "fp8"}, "quantized with fp8"),
        ({"quant_method": "gptq", "bits": 3}, "`bits: 3`"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp": {"bits": 2}}}, "`bits: 2`"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, '`checkpoint_format: "marlin"`'),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "`rotation"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "`pack_dtype"),
        ({"quant_method": "awq", "version": "GEMV"}, '`version: "GEMV"`'),
        ({"quant_method": "awq", "backend": "llm-awq"}, "`backend"),
        (compressed(format="nvfp4-pack-quantized"), "nvfp4"),
        (compressed(format="dense"), '`format: "dense"`'),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "`sparsity_config"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "`transform_config`"),
        (compressed(kv_cache_scheme={"num_bits": 8}), "`kv_cache_scheme`"),
        (compressed(config_groups={"a": scheme(num_bits=3)}), "`num_bits: 3`"),
        (compressed(config_groups={"a": scheme(num_bits=4, type="float")}), "`num_bits: 4`"),
        (compressed(config_groups={"a": scheme(group_size=32, actorder="group")}), "actorder"),
        (compressed(config_groups={"a": scheme(codebook=True)}), "codebook"),
    ],
)
def test_a_scheme_that_is_not_handled_is_refused_by_name(gptq, settings, named):
    edit_config(gptq, lambda config: config.update(quantization_config=settings))
    with pytest.raises(StartupError, match=re.escape(named)):
        LocalEngine(gptq, quantization="auto")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({f"{LAYER}.qzeros": None}, "q_proj.*no tensor `qzeros`"),
        ({f"{LAYER}.scales": None}, "q_proj"),
        ({f"{LAYER}.g_idx": torch.zeros(32).int()}, r"q_proj.weight is \[64, 32\]"),
        ({f"{LAYER}.extra": torch.ones(1)}, "q_proj.*a tensor `extra`"),
        ({f"{LAYER}.g_idx": (torch.arange(64) % 3).int()}, "q_proj.*groups of 22"),
        ({f"{LAYER}.qzeros": torch.full((2, 8), -1).int()}, "q_proj.*zero points overflowed"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(128)}, "up_proj.*bias that the model lacks"),
        ({"model.layers.0.mlp.act.scales": torch.ones(128)}, "mlp.act.*no tensor `qweight`"),
    ],
)
def test_a_layer_that_cannot_be_read_is_refused_by_name(gptq, changes, reason):
    edit_config(gptq, lambda config: config["quantization_config"].pop("meta"))
    save_tensors(
        gptq, {key: one for key, one in (load_file(gptq / WEIGHTS) | changes).items() if one is not None}
    )
    with pytest.raises(StartupError, match=reason):
        LocalEngine(gptq, quantization="auto")


def test_the_first_form_of_compressed_tensors_is_refused(gptq):
    edit_config(gptq, lambda config: config.update(compression_config=config.pop("quantization_config")))
    with pytest.raises(StartupError, match="`compression_config`"):
        LocalEngine(gptq, quantization="auto")


def recorded_base(folder):
    """One-signed rows give zero points of 0 and 15, which GPTQ's first convention wraps."""
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 4}  # AWQ needs outputs in multiples of 64.
    base = tiny_base("llama", folder, attention_bias=True, tie_word_embeddings=True, **sizes)
    tensors = load_file(base / WEIGHTS)
    weight = tensors["model.layers.0.self_attn.v_proj.weight"]
    weight[1], weight[6] = weight[1].abs(), -weight[6].abs()
    save_tensors(base, tensors)
    return in_16_bits(base, "float16")


@pytest.fixture(scope="module")
def gptqmodel_python(tmp_path_factory):
    if given := os.environ.get("GPTQMODEL_PYTHON"):
        return given
    folder = tmp_path_factory.mktemp("gptqmodel")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", "gptqmodel==7.7.0"], check=True)
    return folder / "bin/python"


@pytest.mark.large
@pytest.mark.parametrize(
    ("family", "forms"), [("llama", GPTQMODEL_FORMS), ("gpt2", ["gptq-v2"]), ("qwen3_moe", ["gptq-v2"])]
)
def test_what_gptqmodel_writes_today(gptqmodel_python, tmp_path, family, forms):
    base = tmp_path / "base"
    recorded_base(base) if family == "llama" else in_16_bits(tiny_base(family, base), "float16")
    command = [gptqmodel_python, RECORDED / "record.py", base, tmp_path / "recorded", *forms]
    # With two cores, its default is fewer workers than it needs.
    settings = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for form in forms:
        pair = from_gptqmodel(tmp_path / "recorded" / form, tmp_path / form, tokenizer)
        check(*pair, tmp_path / form, form.split("-")[0])
