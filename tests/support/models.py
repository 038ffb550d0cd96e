"""Tiny random bases, and adapters for them made by PEFT."""

import copy
import json
import warnings
from pathlib import Path

import peft
import torch
import transformers as tf

from tests.support import tokenizers

torch.set_num_threads(1)  # Tiny models only lose by more.
tf.logging.set_verbosity_error()
tf.logging.disable_progress_bar()

MODEL_CLASSES = {
    "fill-mask": tf.AutoModelForMaskedLM,
    "text-classification": tf.AutoModelForSequenceClassification,
    "token-classification": tf.AutoModelForTokenClassification,
    "text-generation": tf.AutoModelForCausalLM,
    "question-answering": tf.AutoModelForQuestionAnswering,
    "feature-extraction": tf.AutoModel,
}
TASK_TYPES = {
    "text-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "text-generation": "CAUSAL_LM",
    "question-answering": "QUESTION_ANS",
    "feature-extraction": "FEATURE_EXTRACTION",
}

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
_ENCODER = _SIZES | {"intermediate_size": 128}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "max_position_embeddings": 4096}
# For each family: its model class, its settings, its tokenizer, and the layers that LoRA usually adapts.
FAMILIES = {
    "bert": (tf.AutoModelForPreTraining, _ENCODER, tokenizers.word_piece, ["query", "value"]),
    "distilbert": (
        tf.AutoModelForMaskedLM,
        _SIZES | {"hidden_dim": 128},
        tokenizers.word_piece,
        ["q_lin", "v_lin"],
    ),
    "roberta": (
        tf.AutoModelForMaskedLM,
        _ENCODER | {"max_position_embeddings": 514, "type_vocab_size": 1},
        lambda: tokenizers.byte_bpe(framed=True),
        ["query", "value"],
    ),
    "gpt2": (
        tf.AutoModelForCausalLM,
        _SIZES,
        lambda: tokenizers.byte_bpe(framed=False),
        ["c_attn", "c_proj"],
    ),
    "llama": (tf.AutoModelForCausalLM, _DECODER, tokenizers.sentence_piece, ["q_proj", "v_proj"]),
}


def tiny_base(family, folder, model_class=None, **settings):
    usual_class, usual, make_tokenizer, _ = FAMILIES[family]
    tokenizer = make_tokenizer()
    if family == "distilbert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    config = tf.AutoConfig.for_model(family, vocab_size=len(tokenizer), **(usual | ids | settings))
    torch.manual_seed(0)
    model = (model_class or usual_class).from_config(config)
    with torch.no_grad():  # Biases start at 0 and norms at 1, which would hide mistakes with them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        if tokenizer.convert_tokens_to_ids("<0x80>") not in (None, tokenizer.unk_token_id) and hasattr(
            model, "lm_head"
        ):
            # A trained model writes valid UTF-8. Tokenizers disagree on how to show anything else.
            model.lm_head.weight[
                tokenizer.convert_tokens_to_ids([f"<0x{byte:X}>" for byte in range(128, 256)])
            ] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def usual_targets(base_path):
    return FAMILIES[tf.AutoConfig.from_pretrained(base_path).model_type][3]


def fresh_model(base_path, task, labels=None, **options):
    if task in ("text-classification", "token-classification") and labels:
        options |= {"num_labels": labels, "ignore_mismatched_sizes": True}
    return MODEL_CLASSES[task].from_pretrained(base_path, dtype=torch.float32, **options).eval()


def trained_model(base_path, task="text-classification", seed=0, labels=3, config=None, prepare=None):
    """Every trainable parameter is moved at random, or an adapter that does nothing would pass every test."""
    torch.manual_seed(seed)
    model = fresh_model(base_path, task, labels if isinstance(labels, int) else len(labels))
    if prepare:
        prepare(model)
    config = copy.deepcopy(config) or peft.LoraConfig(
        r=4, lora_alpha=8, target_modules=usual_targets(base_path)
    )
    config.task_type = config.task_type or TASK_TYPES.get(task)
    if task == "text-classification" and model.config.model_type == "distilbert":
        config.modules_to_save = [*(config.modules_to_save or []), "pre_classifier"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def make_adapter(base_path, folder, task="text-classification", seed=0, labels=3, config=None, prepare=None):
    """`labels` is a count, or names to save in a config.json. `config` is a PEFT config; plain LoRA if None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained_model(base_path, task, seed, labels, config, prepare).save_pretrained(folder)
    if not isinstance(labels, int):
        (Path(folder) / "config.json").write_text(json.dumps({"id2label": dict(enumerate(labels))}))
    return Path(folder)
