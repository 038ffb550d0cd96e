"""That the files which `--method houlsby` writes describe the model that it trained."""

import pytest
import torch

from loramux.training.bases import load_base, load_config
from loramux.training.methods import with_adapter
from loramux.training.settings import TrainingSettings
from tests.adapterhub.answers import Asked, items_for, tokenizer_of
from tests.adapterhub.cases import CLASSIFY, TAG
from tests.adapterhub.seeded import values


@pytest.mark.parametrize("task", [CLASSIFY, TAG])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "llama"])
def test_the_served_adapter_answers_as_the_model_in_training(seeded_engines, tmp_path, family, task):
    engine = seeded_engines(family)
    base = str(engine.model)
    settings = TrainingSettings(task, base, "houlsby", rank=5)
    model = with_adapter(load_base(base, load_config(base), task), settings, steps=1).eval()
    model.load_state_dict({name: values(name, tensor.shape) for name, tensor in model.state_dict().items()})
    model.save_adapter(tmp_path)

    tokenizer = tokenizer_of(engine.model)
    with torch.no_grad():
        logits = model(**tokenizer(items_for(task, tokenizer)[0], return_tensors="pt")).logits[0]
    logprobs, labels = logits.log_softmax(-1).max(-1)
    expected = (
        logits.tolist() if task == CLASSIFY else list(zip(labels.tolist(), logprobs.tolist(), strict=True))
    )
    Asked(engine, task, tmp_path, [expected]).start(count=1)()
