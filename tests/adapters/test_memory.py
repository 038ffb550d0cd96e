"""A loaded adapter has memory of its own, and loading leaves no holes of its size."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.adapter_files import WEIGHTS
from tests.support.models import make_adapter


class Results(TorchDispatchMode):
    """Keeps every tensor that is made, so that no two can have had the same address."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.tensors += [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


def test_the_buffer_is_made_once(engines, tmp_path):
    engine = engines("bert")
    digest = engine.upload(make_adapter(engine.model, tmp_path))
    with Results() as results:
        buffer = engine.load(digest).buffer
    as_long = {
        tensor.untyped_storage().data_ptr()
        for tensor in results.tensors
        if tensor.nbytes > buffer.nbytes // 2
    }
    assert as_long == {buffer.data_ptr()}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True, bias="all", modules_to_save=["LayerNorm"]),
        peft.IA3Config(),
        peft.PromptTuningConfig(num_virtual_tokens=3),
        peft.PrefixTuningConfig(num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_an_adapter_does_not_change_with_its_file(engines, tmp_path, config):
    engine = engines("bert")
    digest = engine.upload(make_adapter(engine.model, tmp_path, config=config))
    adapter = engine.load(digest)
    before = adapter.buffer.clone()
    file = engine.stored(digest) / WEIGHTS
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert before[adapter.spec.table.nbytes :].any()
    assert before.equal(adapter.buffer)
