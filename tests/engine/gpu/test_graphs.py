"""That a step is safe to capture, and what it launches. These watch the interpreter, so they run on the CPU only."""

import pickle

import peft
import pytest
import torch

from loramux.engine import transfer
from loramux.engine.kernels.triton import graphs
from loramux.engine.model_runner import ModelRunner
from tests.support.devices import DEVICE
from tests.support.engines import LocalEngine
from tests.support.methods import configs
from tests.support.models import make_adapter, tiny_base
from tests.support.prequantized import RECORDED, from_gptqmodel
from tests.support.recording import RecordedGraphs, Recording

pytestmark = [
    pytest.mark.skipif(DEVICE != "cpu", reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SETTINGS = {"kernels": "triton", "kv_cache_bytes": 1 << 22, "max_batch_tokens": 32, "max_sequences": 4}


def answers(engine, task, digests):
    """For batches that take the same graph, with other lengths and adapters."""
    options = {"max_new_tokens": 2} if task == "text-generation" else {}
    engine.make_resident(filter(None, digests))
    bare = None if task == "text-generation" else digests[2]  # This encoder has no classifier of its own.
    results = []
    first = [("a", digests[0]), ("the man", digests[1]), ("hello", bare), ("a", digests[3])]
    second = [("one two", digests[4]), ("a", digests[5]), ("the man", digests[6]), ("a", digests[0])]
    for batch in (first, second):
        with engine.paused():
            calls = [engine.start(task, text, digest=digest, **options) for text, digest in batch]
        results += [call.result() for call in calls]
    if task == "text-generation":
        return [(token.id, token.logprob) for result in results for token in result[0].tokens]
    return [(int(item["label"][6:]), item["score"]) for result in results for item in result]


@pytest.mark.parametrize(("family", "task"), [("llama", "text-generation"), ("bert", "text-classification")])
def test_a_recorded_step_replayed_on_other_batches_equals_an_eager_run(tmp_path, family, task):
    base = tiny_base(family, tmp_path / "base", num_hidden_layers=1, num_attention_heads=2)
    found = configs(family, base, task)
    names = ("lora", "dora-bias", "rslora", "all-linear", "saved-layer", "saved-norm", "ia3")
    folders = [
        make_adapter(base, tmp_path / name, task, n, config=found[name]) for n, name in enumerate(names)
    ]
    with RecordedGraphs() as recorded, LocalEngine(base, **SETTINGS) as engine:
        captured = len(recorded.recordings)
        recorded.replays.clear()
        replayed = answers(engine, task, list(map(engine.upload, folders)))
        steps = len(engine.engine.take_stats().observations["batch_tokens"])
    assert (recorded.replays.total(), len(recorded.recordings)) == (steps, captured)
    assert max(recorded.replays.values()) > 1
    with LocalEngine(base, **SETTINGS) as engine:
        eager = answers(engine, task, list(map(engine.upload, folders)))
    torch.testing.assert_close(torch.tensor(replayed), torch.tensor(eager), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "quantization", "expected"),
    [("llama", "int8", 18), ("llama", "none", 18), ("qwen3", "int8", 20), ("gpt2", "int8", 18)],
)
def test_a_decode_step_takes_at_most_20_launches_a_layer(
    tmp_path, monkeypatch, family, quantization, expected
):
    """The graph is captured before any adapter is known."""
    base = tiny_base(family, tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(
        graphs, "capacities", lambda _, tokens, __: [graphs.Capacity(1, 1, True)] * bool(tokens)
    )
    with RecordedGraphs() as recorded, LocalEngine(base, quantization=quantization, **SETTINGS):
        (launches,) = (recording.launches for recording in recorded.recordings)
    assert launches["_join_splits"] == 1
    assert launches.total() - 1 == expected, launches  # The last norm is the model's, and not a layer's.


@pytest.mark.large
@pytest.mark.parametrize(("form", "expected"), [("awq", 18), ("gptq-act-order", 22)])
def test_a_pre_quantized_layers_launches(tmp_path, monkeypatch, form, expected):
    base, _ = from_gptqmodel(RECORDED / form, tmp_path)
    monkeypatch.setattr(
        graphs, "capacities", lambda _, tokens, __: [graphs.Capacity(1, 1, True)] * bool(tokens)
    )
    with RecordedGraphs() as recorded, LocalEngine(base, quantization="auto", **SETTINGS):
        (launches,) = (recording.launches for recording in recorded.recordings)
    assert launches.total() - 1 == expected, launches


@pytest.mark.parametrize(
    ("family", "task"), [("llama", "text-generation"), ("distilbert", "text-classification")]
)
def test_a_whole_step_makes_one_copy_in_and_as_many_launches_for_any_number_of_adapters(
    bases, tmp_path, monkeypatch, family, task
):
    """Around the graph too: embeddings, each adapter's own head, and sampling. None of it waits for the device."""
    options = {
        "temperature": 0.7,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "logit_bias": {4: 1.0},
        "max_new_tokens": 2,
    }
    with RecordedGraphs(), LocalEngine(bases(family), **SETTINGS) as engine:
        config = (
            peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True) if family == "llama" else None
        )
        digests = [
            engine.upload(make_adapter(engine.model, tmp_path / str(n), task, n, 3 + n, config))
            for n in range(4)
        ]
        engine.make_resident(digests)
        run, send, steps = ModelRunner.run, transfer.StagedInputs.send, []

        def watched(runner, batch):
            steps.append(recording := Recording())
            batch = pickle.loads(pickle.dumps(batch))
            return recording.record(lambda: run(runner, batch))

        def sent(inputs):
            steps[-1].launches["copies in"] += 1
            send(inputs)

        monkeypatch.setattr(ModelRunner, "run", watched)
        monkeypatch.setattr(transfer.StagedInputs, "send", sent)
        monkeypatch.setattr(Recording, "replay", lambda _: None)  # Only the launches around it matter.
        monkeypatch.setattr("numpy.isfinite", lambda values: values * 0 != 1)
        for used in (digests[:1] * 4, digests):
            with engine.paused():
                calls = [
                    engine.start(task, "a", digest=d, **options if family == "llama" else {}) for d in used
                ]
            for call in calls:
                call.done()
    one, four = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    assert [step.launches for step in one] == [step.launches for step in four]
    assert {step.launches["copies in"] for step in steps} == {1}


def test_the_sizes_that_are_captured():
    sizes = graphs.capacities(True, 8192, 256)
    assert [size.tokens for size in sizes if size.decode] == [
        1,
        2,
        4,
        8,
        16,
        24,
        32,
        48,
        64,
        96,
        128,
        192,
        256,
    ]
    assert [size.tokens for size in sizes if not size.decode][-3:] == [512, 768, 1024]
    assert [size.tokens for size in graphs.capacities(False, 100, 64)] == [16, 24, 32, 48, 64, 96, 128]
