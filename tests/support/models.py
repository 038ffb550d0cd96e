"""Tiny random bases, and adapters for them made by PEFT."""

import copy
import importlib.util
import json
import warnings
from pathlib import Path

import peft
import torch
import transformers as tf

from tests.support import tokenizers

# If PEFT were the first to import bitsandbytes, that would ask the Hub for a kernel.
if importlib.util.find_spec("bitsandbytes"):
    importlib.import_module("loramux.engine.quant.nf4")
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
    "next-sentence-prediction": tf.AutoModelForNextSentencePrediction,
    "summarization": tf.AutoModelForSeq2SeqLM,
    "translation": tf.AutoModelForSeq2SeqLM,
}
TASK_TYPES = {
    "text-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "text-generation": "CAUSAL_LM",
    "question-answering": "QUESTION_ANS",
    "feature-extraction": "FEATURE_EXTRACTION",
    "summarization": "SEQ_2_SEQ_LM",
    "translation": "SEQ_2_SEQ_LM",
}

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
_ENCODER = _SIZES | {"intermediate_size": 128}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "max_position_embeddings": 4096}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {"d_model": 64, "init_std": 0.3, "decoder_start_token_id": 2, "scale_embedding": True} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}
_UNTIED = {"tie_word_embeddings": False}
_MLM, _LM, _SEQ2SEQ = tf.AutoModelForMaskedLM, tf.AutoModelForCausalLM, tf.AutoModelForSeq2SeqLM
_QV = ["q_proj", "v_proj"]


def _framed_bpe():
    return tokenizers.byte_bpe(framed=True)


def _framed_pieces():
    return tokenizers.sentence_piece("<s> $A </s>", "<s> $A </s> </s> $B </s>", mask_token="<mask>")


def _ended_pieces():
    return tokenizers.sentence_piece("$A </s>", "$A </s> $B </s>", chat_template=None)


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
        _framed_bpe,
        ["query", "value"],
    ),
    "gpt2": (
        tf.AutoModelForCausalLM,
        _SIZES,
        lambda: tokenizers.byte_bpe(framed=False),
        ["c_attn", "c_proj"],
    ),
    "llama": (tf.AutoModelForCausalLM, _DECODER, tokenizers.sentence_piece, _QV),
    "albert": (
        tf.AutoModelForPreTraining,
        _ENCODER | {"embedding_size": 32},
        tokenizers.word_piece,
        ["query", "value"],
    ),
    "xlm-roberta": (_MLM, _ENCODER | {"max_position_embeddings": 514}, _framed_pieces, ["query", "value"]),
    "modernbert": (
        _MLM,
        _ENCODER
        | {
            "num_hidden_layers": 3,
            "local_attention": 8,
            "classifier_pooling": "mean",
            "cls_token_id": 2,
            "sep_token_id": 3,
        },
        tokenizers.word_piece,
        ["Wqkv"],
    ),
    "mistral": (_LM, _DECODER | {"sliding_window": 12}, tokenizers.sentence_piece, _QV),
    "qwen2": (_LM, _DECODER, lambda: tokenizers.byte_bpe(framed=False), _QV),
    "qwen3": (_LM, _DECODER | {"head_dim": 32}, tokenizers.sentence_piece, _QV),
    "t5": (_SEQ2SEQ, _T5, _ended_pieces, ["q", "v"]),
    "mt5": (_SEQ2SEQ, _T5 | _UNTIED, _ended_pieces, ["q", "v", "wi_0"]),
    "bart": (_SEQ2SEQ, _BART, _framed_bpe, _QV),
    "mpnet": (_MLM, _ENCODER | {"max_position_embeddings": 514}, _framed_bpe, ["q", "v"]),
    "deberta-v2": (
        _MLM,
        _ENCODER
        | {
            "relative_attention": True,
            "share_att_key": True,
            "pos_att_type": ["p2c", "c2p"],
            "position_buckets": 16,
            "norm_rel_ebd": "layer_norm",
            "pooler_hidden_size": 64,
        },
        tokenizers.word_piece,
        ["query_proj", "value_proj"],
    ),
    "mixtral": (_LM, _DECODER | {"num_local_experts": 4}, tokenizers.sentence_piece, _QV),
    "qwen3_moe": (
        _LM,
        _DECODER | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
        tokenizers.sentence_piece,
        _QV,
    ),
    "bloom": (_LM, _SIZES | _UNTIED, tokenizers.sentence_piece, ["query_key_value"]),
    "falcon": (_LM, _SIZES | _UNTIED, tokenizers.sentence_piece, ["query_key_value"]),
    "gemma2": (
        _LM,
        _DECODER | _UNTIED | {"head_dim": 16, "sliding_window": 12},
        tokenizers.sentence_piece,
        _QV,
    ),
    "opt": (
        _LM,
        _SIZES | _UNTIED | {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.1},
        tokenizers.sentence_piece,
        [*_QV, "fc1"],
    ),
}


# Parts of a classifier that PEFT does not save unless asked.
_UNSAVED_HEADS = {"distilbert": "pre_classifier", "deberta-v2": "pooler"} | dict.fromkeys(
    ("t5", "mt5", "bart"), "classification_head"
)


def tiny_base(family, folder, model_class=None, **settings):
    usual_class, usual, make_tokenizer, _ = FAMILIES[family]
    tokenizer = make_tokenizer()
    if family in ("distilbert", "modernbert"):
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    config = tf.AutoConfig.for_model(family, vocab_size=len(tokenizer), **(usual | ids | settings))
    torch.manual_seed(0)
    model = (model_class or usual_class).from_config(config)
    with torch.no_grad():  # Biases start at 0 and norms at 1, which would hide mistakes with them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        if family in ("t5", "mt5"):  # With its own large table, a tied model only repeats its last token.
            model.get_input_embeddings().weight *= 0.1
        if make_tokenizer in (tokenizers.sentence_piece, _ended_pieces) and hasattr(model, "lm_head"):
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
    if task == "text-generation" and tf.AutoConfig.from_pretrained(base_path).is_encoder_decoder:
        task = "translation"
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
    rewrites = task == "text-generation" and model.config.is_encoder_decoder
    config.task_type = config.task_type or TASK_TYPES.get("translation" if rewrites else task)
    if task == "text-classification" and (head := _UNSAVED_HEADS.get(model.config.model_type)):
        config.modules_to_save = [*(config.modules_to_save or []), head]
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
