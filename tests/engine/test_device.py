"""The GPU's code path: on the meta device, where needing a value or mixing devices shows, and on the CPU."""

from collections import Counter

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from loadtests.local_engine import PARAMETERS
from loramux.adapters.blueprint import SEQUENCE_CLASSIFIER
from loramux.adapters.load import load_adapter
from loramux.engine import core, heads, resources
from loramux.engine.base import load_base
from loramux.engine.checkpoint import locate
from loramux.engine.families import Shape
from loramux.engine.layers import edits
from loramux.engine.layers.backend import Backend
from loramux.engine.layers.linear import Linear
from loramux.engine.planning import Planner
from loramux.engine.sequence import Request
from loramux.engine.settings import EngineSettings
from loramux.engine.stats import Observations
from loramux.engine.steps import Steps
from loramux.jobs import Job
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case, check_together

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    """Counts the device's operations. There are no values, so a transfer yields fives, and a flag is False."""

    def __init__(self):
        super().__init__()
        self.operations, self.transfers, self.flags_read = Counter(), 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        assert not on_device or all(t.is_meta or t.ndim == 0 for t in tensors), f"{operation} mixes devices"
        if on_device and operation is aten._to_copy.default and str(kwargs.get("device")) == "cpu":
            self.transfers += 1
            return torch.full(args[0].shape, 5.0)
        if on_device and operation is aten._local_scalar_dense.default and args[0].dtype is torch.bool:
            self.flags_read += 1
            return False
        self.operations[operation] += on_device
        return operation(*args, **(kwargs or {}))


def watch_steps(path, adapter_folder, task, adapters, quantization, varlen, options):
    """Three steps for 64 sequences."""
    settings = EngineSettings(model=str(path), quantization=quantization, kv_cache_bytes=1 << 26)
    backend = Backend(torch.device("meta"), torch.bfloat16, varlen=varlen, stacks=True)
    with torch.no_grad():
        on_cpu = load_base(locate(str(path)), settings, Backend(torch.device("cpu"), torch.float32))
        with Watch():  # The check of a batch at start reads flags too.
            base = load_base(locate(str(path)), settings, backend)
    adapter = load_adapter(adapter_folder, on_cpu.blueprint, 512).adapter
    copies = [adapter.converted(lambda tensor: tensor.to("meta", torch.bfloat16)) for _ in range(adapters)]
    steps = Steps(base, settings, Observations())
    for number in range(64):
        text = "the man went to the [MASK] and he bought a gallon of milk"
        request = Request(
            Job(str(number), "a", task, [text], PARAMETERS[task](**options), str(number)), print, 0
        )
        request.adapter = copies[number % adapters]
        Planner(base, steps.window, 1000).plan(request)
        steps.scheduler.add(request.sequences)
    watches = []
    while steps.scheduler.busy and len(watches) < 3:
        chunks = steps.scheduler.schedule()
        with Watch() as watch, torch.no_grad():
            outcomes = steps.runner.run(chunks)
        for outcome in outcomes:
            steps._record(outcome)
        watches.append(watch)
    assert {
        layer.matrix.dense().device.type for layer in base.trunk.layers.values() if isinstance(layer, Linear)
    } == {"meta"}
    return watches


SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "logit_bias": {4: 1.0}}


@pytest.mark.parametrize(
    ("family", "task", "quantization", "varlen", "options"),
    [
        ("llama", "text-generation", "int8", True, SAMPLING | {"top_logprobs": 2, "prompt_logprobs": True}),
        ("llama", "text-generation", "none", False, {}),
        ("gpt2", "text-generation", "int8", False, {}),
        ("bert", "text-classification", "int8", True, {}),
        ("roberta", "token-classification", "none", False, {}),
        ("bert", "fill-mask", "none", True, {"targets": ["store", "cat"]}),
        ("distilbert", "text-classification", "int8", True, {}),
        ("roberta", "text-classification", "none", False, {}),
        ("modernbert", "text-classification", "int8", True, {}),
        ("mistral", "text-generation", "int8", True, {}),
    ],
)
def test_a_step_stays_on_the_device_and_ignores_the_number_of_adapters(
    bases, tmp_path, family, task, quantization, varlen, options
):
    folder = make_adapter(bases(family), tmp_path, task)
    few, many = (
        watch_steps(bases(family), folder, task, count, quantization, varlen, options) for count in (2, 64)
    )
    assert {(watch.transfers, watch.flags_read) for watch in few + many} == {(1, 0)}
    assert [watch.operations.total() for watch in few] == [watch.operations.total() for watch in many]
    assert few[-1].operations[aten.bmm.default] > 0


@pytest.mark.parametrize(
    ("family", "task", "targets"),
    [
        ("t5", "translation", ["q", "v"]),
        ("bart", "summarization", ["q_proj", "v_proj"]),
        ("mpnet", "text-classification", ["q", "v"]),
        ("gemma2", "text-generation", ["q_proj", "v_proj"]),
        ("opt", "text-generation", ["q_proj", "v_proj"]),
    ],
)
def test_a_padded_step_does_too_but_reads_whether_its_masks_have_padding(
    bases, tmp_path, monkeypatch, family, task, targets
):
    # An encoder-decoder's classifier finds the end token by value, so it cannot load where there are none.
    monkeypatch.delitem(heads._MODEL_CLASSES[Shape.ENCODER_DECODER], SEQUENCE_CLASSIFIER)
    folder = make_adapter(bases(family), tmp_path, task, config=peft.LoraConfig(target_modules=targets))
    few, many = (watch_steps(bases(family), folder, task, count, "int8", True, {}) for count in (2, 64))
    assert all(watch.transfers == 1 and watch.flags_read <= 4 for watch in few + many)
    assert [watch.operations.total() for watch in few] == [watch.operations.total() for watch in many]
    assert few[-1].operations[aten.bmm.default] > 0


@pytest.mark.parametrize("family", ["distilbert", "roberta", "deberta-v2", "t5"])
def test_stacked_heads_answer_as_each_does_alone(bases, tmp_path, monkeypatch, family):
    backend = Backend(torch.device("cpu"), torch.float32, stacks=True)
    monkeypatch.setattr(core, "choose_backend", lambda *_: backend)
    stacked, replace = [], edits._replace_together
    monkeypatch.setattr(edits, "_replace_together", lambda *a: stacked.append(len(a[0])) or replace(*a))
    with LocalEngine(bases(family), max_batch_tokens=4096) as engine:
        folders = [make_adapter(engine.model, tmp_path / str(n), seed=n, labels=2 + n) for n in range(4)]
        cases = [Case(engine, "text-classification", folder) for folder in folders]
        with engine.paused():  # Each adapter has another number of rows.
            checks = [case.start(text) for n, case in enumerate(cases) for text in TEXTS[: n + 1]]
        for check in checks:
            check()
    assert stacked == [4]


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "llama", "gpt2", "t5", "deberta-v2", "gemma2"])
def test_16_bit_compute_stays_close(bases, tmp_path, monkeypatch, family, quantization):
    backend = Backend(torch.device("cpu"), torch.bfloat16, stacks=True)
    monkeypatch.setattr(core, "choose_backend", lambda *_: backend)
    with LocalEngine(bases(family), quantization=quantization) as engine:
        folders = [make_adapter(engine.model, tmp_path / str(seed), seed=seed) for seed in range(2)]
        cases = [Case(engine, "text-classification", folder) for folder in folders]
        check_together(engine, cases, TEXTS[:2], tolerance=0.05)


def test_the_kv_pool_takes_what_the_weights_and_adapters_leave_of_the_share(monkeypatch):
    gib = 1 << 30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * gib, 80 * gib))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 * gib)
    settings = EngineSettings(model="", gpu_memory_fraction=0.5, max_sequences=10_000)
    tokens = resources.kv_pool_tokens(settings, Backend(torch.device("cuda"), torch.bfloat16), 1 << 17, 8192)
    assert tokens << 17 == (40 - 16 - 2 * 2) * gib * 4 // 5
