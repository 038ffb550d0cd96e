"""A random two-layer BERT, for runs whose point is the number of requests and not their arithmetic."""

from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from loadtests.adapters import BERT, RANK, Classifiers
from loadtests.peft_models import load_tokenizer

LABELS = 77


def tiny_classifiers(store: Path) -> Classifiers:
    model, adapter = store / "tiny-bert", store / "tiny-original"
    if not (adapter / "config.json").exists():  # written last
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 1,
        }
        # Weights wider than the default make answers depend on the text.
        transformers.BertForPreTraining(
            transformers.BertConfig(initializer_range=0.1, **sizes)
        ).save_pretrained(model)
        load_tokenizer(BERT).save_pretrained(model)
        classifier = transformers.BertForSequenceClassification.from_pretrained(model, num_labels=LABELS)
        torch.nn.init.normal_(classifier.classifier.weight, std=1.0)  # so that few labels are plausible
        lora = LoraConfig(
            task_type="SEQ_CLS", r=RANK, target_modules=["query", "value"], init_lora_weights=False
        )
        get_peft_model(classifier, lora).save_pretrained(adapter)
        classifier.config.to_json_file(adapter / "config.json")
    return Classifiers(store, "tiny", "tiny", str(model), adapter)
