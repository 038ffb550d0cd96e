"""Mixtures of experts, with a LoRA on the attention layers, against transformers and PEFT."""

import peft
import pytest
import torch

from loramux.errors import InvalidAdapter
from tests.support.models import fresh_model, make_adapter
from tests.support.parity import TEXTS, Case, check_together, generation_error
from tests.support.reference import Reference

TASK = "text-generation"
pytestmark = pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])


def test_float_experts_match_and_are_counted(engines, tmp_path, family):
    engine = engines(family)
    cases = [
        Case(engine, TASK, adapter, new_tokens=4)
        for adapter in (None, make_adapter(engine.model, tmp_path, TASK))
    ]
    check_together(engine, cases, TEXTS[:2])
    expected = sum(parameter.nbytes for parameter in fresh_model(engine.model, TASK).parameters())
    assert engine.engine.info.weight_bytes == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("quantization", "bytes_each", "tolerance"), [("int8", 1.7, 0.05), ("nf4", 0.6, 1e-4)]
)
def test_quantized_experts_match_peft_on_the_same_rounded_weights(
    engines, tmp_path, family, quantization, bytes_each, tolerance
):
    """int8 also rounds its inputs, and keeps an eighth of so narrow a matrix in float32."""
    engine = engines(family, quantization=quantization)
    adapter = make_adapter(engine.model, tmp_path, TASK)
    reference, ours, total = Reference(engine.model, TASK, adapter), engine.base.backbone.model, 0
    theirs = reference.model.get_base_model().model
    for name, module in ours.named_modules():
        if hasattr(module, "matrix"):
            layer = theirs.get_submodule(name)
            getattr(layer, "base_layer", layer).weight.data = module.matrix.dense()
        elif name.endswith(".experts"):
            layer, total = theirs.get_submodule(name), total + module.nbytes
            for weight, matrices in ((layer.gate_up_proj, module._up), (layer.down_proj, module._down)):
                rounded = torch.stack([matrix.dense() for (matrix,) in matrices])
                assert 0 < (rounded - weight).norm() < 0.11 * weight.norm()
                weight.data = rounded
    weights = sum(one.numel() for name, one in theirs.named_parameters() if ".experts." in name)
    assert weights / 2 < total < weights * bytes_each
    ours_without = sum(one.nbytes for one in ours.parameters())
    assert (
        total + ours_without < engine.engine.info.weight_bytes < engines(family).engine.info.weight_bytes / 2
    )
    result = engine.ask(TASK, TEXTS[0], digest=engine.upload(adapter), max_new_tokens=4)
    assert generation_error(result, reference, TEXTS[0]) < tolerance


def test_an_adapter_of_the_experts_is_refused(engines, tmp_path, family):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    engine = engines(family)
    with pytest.raises(InvalidAdapter, match=r"target_parameters|experts"):
        engine.upload(make_adapter(engine.model, tmp_path, TASK, config=config))
