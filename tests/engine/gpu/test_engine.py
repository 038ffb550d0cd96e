"""The whole engine on its Triton back end, with graphs and overlapping steps, against transformers and PEFT."""

import contextlib
import importlib.util

import peft
import pytest
import torch

from loadtests import local_engine
from loramux import errors
from loramux.engine.kernels.triton.blocks import TritonBlocks
from tests.support.adapter_files import edit_tensors
from tests.support.devices import DEVICE, DTYPES
from tests.support.engines import LocalEngine, wait_until
from tests.support.methods import configs
from tests.support.models import make_adapter, tiny_base, usual_targets
from tests.support.parity import Case, check_together, generation_error, tasks_of
from tests.support.prequantized import RECORDED, from_gptqmodel
from tests.support.recording import RecordedGraphs, run_recording_worker
from tests.support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the padding of a graph's rows

# In log-probability. On these models, another adapter's differ by 0.3 or more.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
METHODS = {
    "rslora",
    "lora-bias",
    "dora-bias",
    "adalora",
    "ia3",
    "prompt",
    "prefix",
    "embedding-dora",
    "all-linear",
}
METHODS |= {"saved-norm", "saved-layer", "token-rows", "output", "saved-output"}
SHORT = "the man"


def triton_engine(model, **settings):
    usual = {"device": DEVICE, "kernels": "triton", "dtype": "float32", "kv_cache_bytes": 1 << 22}
    with RecordedGraphs() if DEVICE == "cpu" else contextlib.nullcontext():
        return LocalEngine(model, **usual | {"max_batch_tokens": 512, "max_sequences": 32} | settings)


@pytest.fixture
def llama(bases):
    with triton_engine(bases("llama"), max_batch_tokens=32, max_sequences=4, kv_page_tokens=4) as engine:
        yield engine


@pytest.fixture(scope="module", params=["bert", "gpt2", "llama"])
def every_method(request, tmp_path_factory):
    """A base, its task, and the folder and the reference of an adapter of each method."""
    family, folder = request.param, tmp_path_factory.mktemp("methods")
    heads = {"num_attention_heads": 2} | ({"num_key_value_heads": 1} if family == "llama" else {})
    base = tiny_base(family, folder / "base", **heads)
    task = "text-classification" if family == "bert" else "text-generation"
    # The rest differ from these only in how their files are read.
    found = {name: config for name, config in configs(family, base, task).items() if name in METHODS}
    # Its inputs are scaled in a layer that shares them, which the fused blocks leave to the model's own.
    first = usual_targets(base)[0]
    found["ia3-shared"] = peft.IA3Config(target_modules=[first], feedforward_modules=[first])
    folders = {
        name: make_adapter(base, folder / name, task, seed, 2 + seed, config)
        for seed, (name, config) in enumerate(found.items())
    }
    return base, task, {name: (one, Reference(base, task, one)) for name, one in folders.items()}


def log_error(task, result, reference):
    if task == "text-classification":
        ours = [item["score"] for item in sorted(result, key=lambda item: int(item["label"][6:]))]
        return (torch.tensor(ours).log() - torch.tensor(reference.classify(SHORT)).log()).abs().max()
    return generation_error(result, reference, SHORT)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_method_shares_a_batch_and_matches_peft(every_method, dtype):
    base, task, adapters = every_method
    options = {"max_new_tokens": 2, "ignore_eos": True} if task == "text-generation" else {}
    with triton_engine(base, dtype=dtype) as engine:
        digests = {name: engine.upload(folder) for name, (folder, _) in adapters.items()}
        engine.make_resident(digests.values())
        with engine.paused():
            calls = {
                name: engine.start(task, SHORT, digest=digest, **options) for name, digest in digests.items()
            }
        found = {
            name: float(log_error(task, call.result(), adapters[name][1])) for name, call in calls.items()
        }
        assert {name: error for name, error in found.items() if not error < TOLERANCES[dtype]} == {}
        assert set(engine.engine.take_stats().observations["batch_adapters"]) == {len(adapters)}


@pytest.mark.parametrize("family", ["mistral", "qwen3", "modernbert", "albert", "roberta", "t5"])
def test_other_families(tmp_path, family):
    task = tasks_of(family)[0]
    sizes = {"mistral": {"sliding_window": 3}, "modernbert": {"local_attention": 4, "num_hidden_layers": 2}}
    base = tiny_base(family, tmp_path / "base", **sizes.get(family, {}))
    with triton_engine(base, max_batch_tokens=16, max_sequences=2) as engine:
        config = peft.LoraConfig(r=5, target_modules=usual_targets(engine.model))
        adapter = make_adapter(engine.model, tmp_path, task, config=config)
        check_together(engine, [Case(engine, task, adapter, new_tokens=2)], ["the man went to the [MASK]"])


@pytest.mark.parametrize(
    "form",
    ["gptq-act-order", *(pytest.param(form, marks=pytest.mark.large) for form in ("gptq-mixed", "awq"))],
)
def test_a_pre_quantized_base_matches_peft_on_its_librarys_weights(tmp_path, form):
    task, (quantized, dense) = "text-generation", from_gptqmodel(RECORDED / form, tmp_path)
    adapter = make_adapter(dense, tmp_path / "adapter", task)
    with triton_engine(quantized, quantization="auto", max_batch_tokens=16, max_sequences=1) as engine:
        result = engine.ask(task, SHORT, digest=engine.upload(adapter), max_new_tokens=2)
    assert log_error(task, result, Reference(dense, task, adapter)) < TOLERANCES["float32"]


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_a_quantized_base_matches_peft_on_the_same_rounded_weights(bases, tmp_path, quantization):
    if quantization == "nf4" and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    task = "text-generation"
    with triton_engine(
        bases("llama"), quantization=quantization, max_batch_tokens=32, max_sequences=1
    ) as engine:
        adapter = make_adapter(
            engine.model, tmp_path, task, config=configs("llama", engine.model, task)["dora"]
        )
        reference, blueprint = Reference(engine.model, task, adapter), engine.base.blueprint
        for path, layer in (blueprint.backbone | blueprint.heads[task].layers).items():
            if layer.kind == "linear":
                reference.model.get_base_model().get_submodule(path).weight.data = layer.read("weight")
        check_together(engine, [Case(engine, task, adapter, reference=reference, new_tokens=2)], [SHORT])


def test_steps_that_overlap_give_what_steps_in_turn_give(engines, llama):
    """With chunked prompts, more sequences than run at once, and endings that the host sees a step late."""
    plain = engines("llama")
    fourth = plain.ask("text-generation", "hello", max_new_tokens=4)[0].tokens[3].id
    long = list(range(300, 320))
    asked = [
        (long, {"prompt_logprobs": True, "top_logprobs": 2}),
        ("hello", {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "seed": 3}),
        ("hello", {"logit_bias": {fourth: 3.0}, "repetition_penalty": 5.0}),
        ("hello", {"logit_bias": {2: 100.0}, "min_new_tokens": 2}),  # 2 is the end token.
        (long, {"max_new_tokens": 1}),
        ("hello", {"logit_bias": {fourth: 3.0}, "frequency_penalty": 2.0, "no_repeat_ngram_size": 2}),
    ]
    answers = []
    for engine in (plain, llama):
        with engine.paused():
            calls = [
                engine.start("text-generation", text, **{"max_new_tokens": 4} | own) for text, own in asked
            ]
        answers.append([call.result()[0] for call in calls])
    for expected, actual in zip(*answers, strict=True):
        assert (actual.text, actual.finish_reason) == (expected.text, expected.finish_reason)
        for ours, theirs in zip(
            actual.prompt[1:] + actual.tokens, expected.prompt[1:] + expected.tokens, strict=True
        ):
            assert (ours.id, ours.logprob) == (theirs.id, pytest.approx(theirs.logprob, abs=1e-4))
    wait_until(lambda: llama.engine.take_stats().kv_cache_usage_ratio == 0)


def test_drafts_between_overlapping_steps_change_no_text(engines, llama):
    options = {"max_new_tokens": 9, "logit_bias": {7: 30.0, 8: 30.0}, "temperature": 1.0, "seed": 1}
    plain = engines("llama", speculation="none")
    expected, actual = (
        engine.ask("text-generation", [7, 7, 8, 8, 7, 7], **options)[0] for engine in (plain, llama)
    )
    assert [(token.id, token.logprob) for token in actual.tokens] == [
        (token.id, pytest.approx(token.logprob, abs=1e-4)) for token in expected.tokens
    ]
    drafts = llama.engine.take_stats().observations
    assert 0 < sum(drafts["accepted_draft_tokens"]) < sum(drafts["draft_tokens"])


def test_attention_weights_come_from_beside_the_fused_blocks(engines, llama):
    with llama.paused():
        neighbour = Case(llama, "text-generation", new_tokens=1).start(SHORT)
        call = llama.start("attention", "hello world")
    expected = engines("llama").ask("attention", "hello world")["weights"]
    torch.testing.assert_close(torch.tensor(call.result()["weights"]), torch.tensor(expected))
    neighbour()


def test_a_graph_that_answers_wrongly_stops_the_start(tmp_path, monkeypatch, checked_start):
    base = tiny_base("bert", tmp_path, num_hidden_layers=1, num_attention_heads=1)
    triton_engine(base, max_batch_tokens=48).close()
    monkeypatch.setattr(TritonBlocks, "_replay", lambda self, capacity, x: x)
    with pytest.raises(errors.StartupError, match="differently in a batch"):
        triton_engine(base, max_batch_tokens=48)


def test_an_adapter_that_overflows_in_float16_harms_no_neighbour(bases, tmp_path):
    task = "text-generation"
    with triton_engine(bases("llama"), dtype="float16", max_batch_tokens=32, max_sequences=2) as engine:
        tame, wild, huge = (make_adapter(engine.model, tmp_path / name, task) for name in "abc")
        edit_tensors(wild, lambda tensors: {name: tensor * 1e4 for name, tensor in tensors.items()})
        edit_tensors(huge, lambda tensors: {name: tensor * 1e7 for name, tensor in tensors.items()})
        with pytest.raises(errors.InvalidAdapter, match="too large for float16"):
            engine.upload(huge)
        digests, reference = [engine.upload(wild), engine.upload(tame)], Reference(engine.model, task, tame)
        engine.make_resident(digests)
        with engine.paused():
            calls = [engine.start(task, SHORT, digest=digest, max_new_tokens=2) for digest in digests]
        with pytest.raises(errors.LoramuxError, match="not finite"):
            calls[0].done()
        again = engine.start(
            task, SHORT, digest=digests[1], max_new_tokens=2
        )  # in the pages and rows that held NaN
        for call in (calls[1], again):
            assert log_error(task, call.result(), reference) < TOLERANCES["float16"]


@pytest.mark.large
@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_split_base_matches_peft_in_its_graphs(bases, tmp_path, monkeypatch, checked_start):
    if DEVICE == "cpu":
        monkeypatch.setattr(local_engine, "_run_on_own_card", run_recording_worker)
    base, task = bases("llama"), "text-generation"
    found = configs("llama", base, task)
    with triton_engine(base, tensor_parallel=2, max_batch_tokens=32, max_sequences=4) as engine:
        cases = [
            Case(
                engine,
                task,
                make_adapter(base, tmp_path / name, task, seed, config=found[name]),
                new_tokens=3,
            )
            for seed, name in enumerate(("all-linear", "dora-bias", "ia3"))
        ]
        check_together(engine, cases, [SHORT])
