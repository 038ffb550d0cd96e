"""Hybrid decoders, longrope, and the text model inside a multimodal checkpoint, against transformers and PEFT."""

import peft
import pytest
import safetensors.torch
import torch
import transformers as tf

from loramux.errors import StartupError
from tests.support import tokenizers
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case, check_together
from tests.support.reference import Reference

TASK = "text-generation"
TEXT = {
    "vocab_size": len(tokenizers.sentence_piece()), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512,
    "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
LINEAR_ATTENTION = TEXT | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
}  # fmt: skip
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
MULTIMODAL = {
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 12},
        "vision_config": VISION,
        "mm_tokens_per_image": 1,
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral"},
    },
    "qwen3_5": {
        "text_config": LINEAR_ATTENTION,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "out_hidden_size": 32,
        },
    },
}


def saved(folder, family, model_class=tf.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    model = model_class.from_config(tf.AutoConfig.for_model(family, **settings))
    tokenizer = tokenizers.sentence_piece()
    with torch.no_grad():  # A trained model writes valid UTF-8.
        model.lm_head.weight[
            tokenizer.convert_tokens_to_ids([f"<0x{byte:X}>" for byte in range(128, 256)])
        ] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("lfm2", TEXT | {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False}),
        ("qwen3_5_text", LINEAR_ATTENTION),
    ],
)
def test_hybrid_decoders_join_leave_and_fork(tmp_path, family, settings):
    base = saved(tmp_path / "base", family, **settings)
    adapter = make_adapter(
        base, tmp_path / "adapter", TASK, config=peft.LoraConfig(r=4, target_modules="all-linear")
    )
    with LocalEngine(base, max_batch_tokens=20) as engine:
        cases = [Case(engine, TASK, new_tokens=4), Case(engine, TASK, adapter)]
        check_together(engine, cases)
        (searched,) = engine.ask(TASK, TEXTS[0], num_beams=3, max_new_tokens=8)
    assert [token.id for token in searched.tokens] == cases[0].reference.generate_ids(
        TEXTS[0], 8, num_beams=3
    )


def test_longrope_serves_its_whole_window_and_rows_do_not_change_each_other(tmp_path):
    rope = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}
    base = saved(tmp_path, "phi3", **TEXT | rope)
    with LocalEngine(base) as engine:
        assert engine.engine.info.window == 512
        case = Case(engine, TASK, new_tokens=12)
        lengths = sorted(len(case.reference.prompt_ids(text)) for text in TEXTS)
        assert lengths[0] + 12 < 24 < lengths[-1] and any(12 < length <= 24 for length in lengths)
        check_together(engine, [case])


def test_a_decoder_that_cannot_be_batched_says_so(tmp_path):
    base = saved(tmp_path, "mamba", vocab_size=TEXT["vocab_size"], hidden_size=16, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"mamba.* not served"):
        LocalEngine(base)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_inside_a_multimodal_checkpoint(tmp_path, family):
    whole = tf.AutoModelForImageTextToText
    base = saved(
        tmp_path / "base", family, whole, **MULTIMODAL[family], tie_word_embeddings=family == "gemma3"
    )
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "qkv"], init_lora_weights=False)
    peft.get_peft_model(whole.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")

    def reference(adapter):
        made = Reference.__new__(Reference)
        made.model, made.tokenizer = (
            whole.from_pretrained(base).eval(),
            tf.AutoTokenizer.from_pretrained(base),
        )
        made.model = peft.PeftModel.from_pretrained(made.model, adapter).eval() if adapter else made.model
        return made

    with LocalEngine(base) as engine:
        cases = [Case(engine, TASK, each, reference=reference(each)) for each in (None, tmp_path / "adapter")]
        assert "for images" in engine.report.notices[0]
        check_together(engine, cases, TEXTS[:3])
        stored, sent = (
            safetensors.torch.load_file(folder / "adapter_model.safetensors")
            for folder in (engine.stored(cases[1].digest), tmp_path / "adapter")
        )
        assert stored.keys() == sent.keys()

        # As transformers 4 named them, and as the text model alone does.
        for layers in ("language_model.model.layers", "model.layers"):
            renamed = {
                key.replace("model.language_model.layers", layers): value for key, value in sent.items()
            }
            safetensors.torch.save_file(renamed, tmp_path / "adapter/adapter_model.safetensors")
            Case(engine, TASK, tmp_path / "adapter", reference=cases[1].reference).start(TEXTS[0])()
