"""What the `adapters` library is asked to make. `make test-large` runs every case in the library itself."""

CLASSIFY, TAG, ANSWER = "text-classification", "token-classification", "question-answering"
FILL, WRITE = "fill-mask", "text-generation"
FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "llama", "mistral")
_DECODERS = ("gpt2", "llama", "mistral")

_CLASSIFIER = ["classification", {"num_labels": 3, "id2label": ["no", "maybe", "yes"]}]
_TAGGER = ["tagging", {"num_labels": 3, "id2label": ["O", "B-LOC", "I-LOC"]}]
_EVERY_LORA = {"r": 3, "alpha": 7, "intermediate_lora": True, "output_lora": True}


def _case(task, method, head=None, **more):
    """`method` is the library's name for a config, with or without changes to it, or a list of those."""
    method = [method, {}] if isinstance(method, str) else method
    return {"task": task, "method": method, "head": head} | more


def _classifier(method, **options):
    return _case(CLASSIFY, method, ["classification", {"num_labels": 2} | options])


def _usual(family):
    language, model = (
        (WRITE, "AutoModelForCausalLM") if family in _DECODERS else (FILL, "AutoModelForMaskedLM")
    )
    return {
        "houlsby": _case(CLASSIFY, "houlsby", _CLASSIFIER),
        "pfeiffer": _case(TAG, "pfeiffer", _TAGGER, safetensors=True),
        "parallel": _case(ANSWER, ["par_bn", {"scaling": 2.0}], ["qa", {}]),
        "lora": _case(language, ["lora", _EVERY_LORA], static=model, with_head=False),
        "houlsby-no-head": _case(language, "houlsby", static=model, with_head=False),
    }


_OWN_NORMS = {"ln_before": True, "ln_after": True}
_ADAPTER_PLUS = {"original_ln_after": False, "residual_before_ln": False, "scaling": "channel"}
_UNEVEN = {"reduction_factor": {"1": 5, "default": 0.5}, "non_linearity": "LeakyReLU"}
_MORE = {
    "bert": {
        "own-norms": _classifier(["houlsby", _OWN_NORMS], layers=3, activation_function="gelu"),
        "skip-before-norm": _classifier(
            ["pfeiffer", _OWN_NORMS | {"adapter_residual_before_ln": True}], layers=1
        ),
        "post-add": _classifier(["pfeiffer", {"residual_before_ln": "post_add"}], use_pooler=True),
        "adapter-plus": _classifier(["pfeiffer", _ADAPTER_PLUS | {"mh_adapter": True}], multilabel=True),
        "uneven": _classifier(["houlsby", _UNEVEN], num_labels=1, activation_function=None),
        "union": _classifier(
            [["lora", {"leave_out": [0]}], ["scaled_par_bn", _OWN_NORMS | {"leave_out": [1]}]]
        ),
        "ia3": _classifier(["ia3", {"alpha": 2}]),
        "old-gelu": _classifier(["houlsby", {"non_linearity": "gelu"}]) | {"saved_as": {"version": None}},
        "old-lora": _classifier(["lora", _EVERY_LORA]) | {"saved_as": {"version": "adapters.1.0.1"}},
        "static": _case(CLASSIFY, "pfeiffer", static="BertForSequenceClassification", labels=4),
        "static-answers": _case(ANSWER, "houlsby", static="BertForQuestionAnswering"),
        "static-masked": _case(FILL, "pfeiffer", static="BertForMaskedLM"),
        "masked": _case(FILL, "pfeiffer", ["masked_lm", {}]),
    },
    "roberta": {
        "static": _case(CLASSIFY, "pfeiffer", static="RobertaForSequenceClassification", labels=3),
        "masked": _case(FILL, "pfeiffer", ["masked_lm", {}]),
    },
    "distilbert": {
        "static": _case(CLASSIFY, "pfeiffer", static="DistilBertForSequenceClassification", labels=3),
        "masked": _case(FILL, "pfeiffer", ["masked_lm", {}]),
    },
    "gpt2": {
        "ia3": _case(WRITE, ["ia3", {"alpha": 2}]),
        "tied-head": _case(WRITE, "pfeiffer", ["plain_causal_lm", {}]),
        "trained-table": _case(WRITE, "pfeiffer", ["plain_causal_lm", {}], train_embeddings=True),
        "static": _case(
            TAG, ["lora", {"attn_matrices": ["v", "k"]}], static="GPT2ForTokenClassification", labels=3
        ),
    },
    "llama": {
        "adapter-plus": _case(WRITE, ["pfeiffer", _ADAPTER_PLUS]),
        "own-head": _case(WRITE, ["par_bn", {"mh_adapter": True, "scaling": 0.5}], ["plain_causal_lm", {}]),
        "static": _case(CLASSIFY, "houlsby", static="LlamaForSequenceClassification", labels=3),
        "static-writer": _case(WRITE, "pfeiffer", static="LlamaForCausalLM"),
    },
}
CASES = {
    f"{family}/{name}": case
    for family in FAMILIES
    for name, case in (_usual(family) | _MORE.get(family, {})).items()
}
# Those whose files and answers are kept. After a change to one, run `python -m tests.adapterhub.record`.
_KEPT = {
    "bert": "houlsby pfeiffer parallel lora post-add adapter-plus uneven ia3 old-lora static masked",
    "roberta": "pfeiffer",
    "distilbert": "houlsby",
    "gpt2": "houlsby lora tied-head houlsby-no-head",
    "llama": "houlsby parallel adapter-plus houlsby-no-head",
}
RECORDED = [f"{family}/{name}" for family, names in _KEPT.items() for name in names.split()]
