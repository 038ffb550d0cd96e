"""What a request may cost, and that its text is worked on fairly and no longer than it lives."""

import dataclasses
import random
import subprocess
import sys
import threading
import time

import psutil
import pytest

from loramux import errors
from loramux.engine import step_loop
from loramux.engine.fair_pool import FairPool
from loramux.parameters import Chat, Message, Question
from loramux.tasks.inputs import encode
from loramux.text import templates
from loramux.text.vocabulary import Vocabulary
from tests.support.engines import wait_until
from tests.support.models import make_adapter

LOOPS = (
    "{% if messages[0].content != 'Hello' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}Hello"
)


def chat(text):
    return Chat([Message("user", text)])


def looping_children():
    children = [child for child in psutil.Process().children() if child.status() == psutil.STATUS_RUNNING]
    return [child for child in children if "sandbox_worker" in " ".join(child.cmdline())]


@pytest.mark.parametrize("ending", ["cancelled", "deadline"])
def test_slow_templates_hold_one_thread_and_end_with_their_requests(engines, tmp_path, monkeypatch, ending):
    monkeypatch.setattr(templates, "_CPU_SECONDS", 600)
    engine = engines("llama")
    folder = make_adapter(engine.model, tmp_path, "text-generation")
    (folder / "chat_template.jinja").write_text(LOOPS)
    options = {"digest": engine.upload(folder), "max_new_tokens": 2}
    slow = [engine.start("text-generation", chat("Hi"), **options) for _ in range(16)]
    wait_until(looping_children)
    assert engine.ask("text-generation", chat("Hello"), tenant="b", **options)
    wait_until(lambda: len(looping_children()) == 1)
    assert all(call.events.empty() for call in slow)
    for call in slow:
        engine.engine.cancel(call.job.id)
    if ending == "deadline":
        with pytest.raises(errors.DeadlineExceeded):
            engine.ask("text-generation", chat("Hi"), timeout=0.3, **options)
    assert engine.ask("text-generation", chat("Hello"), timeout=30, **options)
    wait_until(lambda: not looping_children())


def test_a_tenant_is_charged_for_its_time_on_the_threads():
    pool, gate, order = FairPool(1, 1, "test", lambda: None), threading.Event(), []
    pool.submit("gate", gate.wait)
    for _ in range(3):
        pool.submit("slow", lambda: (time.sleep(0.3), order.append("slow")))
    for _ in range(20):
        pool.submit("quick", lambda: order.append("quick"))
    gate.set()
    wait_until(lambda: len(order) == 23)
    pool.close()
    assert order == ["slow", *["quick"] * 20, "slow", "slow"]


def test_constrained_sequences_take_turns_when_their_masks_are_slow(engines, monkeypatch):
    engine, schema = engines("llama"), {"type": "array", "items": {"type": "integer"}, "minItems": 4}
    options = {
        "json_schema": schema,
        "num_return_sequences": 6,
        "temperature": 1.0,
        "seed": 1,
        "max_new_tokens": 8,
    }
    together = engine.ask("text-generation", "hello", **options)
    engine.engine.take_stats()
    monkeypatch.setattr(step_loop, "_PREPARE_SECONDS", 0)
    in_turns = engine.ask("text-generation", "hello", **options)
    assert [one.text for one in in_turns] == [one.text for one in together]
    assert set(engine.engine.take_stats().observations["batch_tokens"][1:]) == {1}


@pytest.fixture
def tokenized(monkeypatch):
    """The lengths of the texts that were tokenized."""
    lengths, encode = [], Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary, "encode", lambda self, text: (lengths.append(len(text)), encode(self, text))[1]
    )
    return lengths


def test_a_text_that_is_too_long_is_refused_before_the_others_are_read(engines, tokenized):
    engine = engines("bert")
    tokenized.clear()
    with pytest.raises(errors.TooLarge, match="Input 7: The text has 1000001 characters"):
        engine.start("feature-extraction", *["a " * 500_000] * 7, "a" * 1_000_001, truncate=True).done()
    with pytest.raises(errors.InvalidInput, match="window is 512"):
        engine.ask("feature-extraction", "a " * 500_000)
    assert sum(tokenized) < 20_000


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_the_part_of_a_long_text_that_is_read_has_the_tokens_that_are_kept(engines, tokenized, family):
    model, chance = (
        dataclasses.replace(engines(family).engine._planner.model(None), window=16),
        random.Random(0),
    )
    fragments = ["the", " the", "a", " ", "\n", "é", "北", "1", ".", "happy", "<s>"]
    for _ in range(40):
        text = "".join(chance.choice(fragments) * chance.choice([1, 1, 1, 2, 7, 300]) for _ in range(200))
        whole = model.vocabulary.encode(text).ids
        assert encode(text, model, "start").ids[:16] == whole[:16]
        assert encode(text, model, "end").ids[-16:] == whole[-16:]
    tokenized.clear()
    encode("the man " * 100_000, model, "start")
    assert sum(tokenized) < 1000


@pytest.mark.parametrize(
    ("family", "task", "inputs", "options", "cause"),
    [
        ("bert", "attention", ["a " * 254] * 300, {}, "answer could take"),
        ("bert", "fill-mask", ["[MASK] " * 50 + "a " * 450] * 50, {"top_k": 100}, "answer could take"),
        (
            "llama",
            "text-generation",
            ["a"] * 1024,
            {"num_return_sequences": 128, "max_new_tokens": 1},
            "would run",
        ),
        (
            "llama",
            "text-generation",
            ["a"],
            {"num_return_sequences": 128, "max_new_tokens": 4000},
            "answer could",
        ),
        (
            "llama",
            "text-generation",
            ["a " * 3000] * 8,
            {"prompt_logprobs": True, "top_logprobs": 20},
            "answer could",
        ),
    ],
)
def test_a_costly_request_is_refused_before_it_runs(engines, family, task, inputs, options, cause):
    engine = engines(family)
    engine.engine.take_stats()
    with pytest.raises(errors.TooLarge, match=cause):
        engine.start(task, *inputs, **options).done()
    assert not engine.engine.take_stats().observations.get("batch_tokens")


def test_windows_and_labels_count_towards_the_limit(engines, tmp_path):
    engine = engines("bert", max_request_tokens=4000, max_answer_bytes=20_000)
    text, labels = "the man " * 200, ["entailment", "neutral", "contradiction"]
    for task, item, head, options in [
        ("zero-shot-classification", text, "text-classification", {"candidate_labels": list("abcdefghijk")}),
        ("question-answering", Question("who", text), "question-answering", {"max_seq_len": 16}),
        ("token-classification", text * 11, "token-classification", {}),
        ("token-classification", text, "token-classification", {"aggregation_strategy": "none"}),
    ]:
        folder = make_adapter(engine.model, tmp_path / head, head, labels=labels if "class" in head else 2)
        with pytest.raises(errors.TooLarge):
            engine.ask(task, item, digest=engine.upload(folder), **options)


def test_a_default_length_is_cut_to_what_the_answer_may_hold(engines):
    engine = engines("llama", max_answer_bytes=128 * 30)
    [answer] = engine.ask("text-generation", "hello", default_new_tokens=None, ignore_eos=True)
    assert (len(answer.tokens), answer.finish_reason) == (30, "length")


UNDER_A_CAP = """
import resource, sys
import psutil
from loadtests.local_engine import LocalEngine
from loramux.errors import TooLarge

with LocalEngine(sys.argv[1], quantization="none", threads=1) as engine:
    digest = engine.upload(sys.argv[2])
    engine.ask("zero-shot-classification", "hello", digest=digest, candidate_labels=["a"])
    cap = psutil.Process().memory_info().data + (150 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    requests = [
        ("attention", ["a " * 254] * 300, {}),
        ("feature-extraction", ["a " * 500_000] * 7 + ["a" * 1_000_001], {"truncate": True}),
    ]
    for size in (30_000, 1_000_000):
        options = {"digest": digest, "candidate_labels": ["a" * size], "hypothesis_template": "{}" * size}
        requests.append(("zero-shot-classification", ["hello"], options))
    for task, inputs, options in requests:
        try:
            engine.start(task, *inputs, **options).done()
        except TooLarge:
            print("refused")
"""


def test_refusing_them_takes_little_memory(bases, tmp_path):
    folder = make_adapter(bases("bert"), tmp_path, labels=["entailment", "contradiction"])
    finished = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, bases("bert"), folder], capture_output=True, text=True
    )
    assert finished.stdout.split() == ["refused"] * 4, finished.stderr[-2000:]
