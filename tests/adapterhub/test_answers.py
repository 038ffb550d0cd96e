"""Adapters that the `adapters` library made, against the answers that it gave."""

import peft
import pytest
import torch

from loramux.engine.models.packed import PackedBackbone
from tests.adapterhub.answers import LONG, check_in_one_batch
from tests.adapterhub.cases import CLASSIFY, RECORDED, WRITE
from tests.adapterhub.record import asked, recorded
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "gpt2", "llama"])
def test_the_recorded_cases_match_in_one_batch_with_loras_and_the_bare_base(seeded_engines, tmp_path, family):
    engine = seeded_engines(family)
    cases = {name: asked(engine, name, tmp_path) for name in RECORDED if name.startswith(f"{family}/")}
    assert cases
    check_in_one_batch(engine, family, cases, tmp_path)


@pytest.mark.large
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_recorded_cases_match_on_a_split_base(seeded_bases, tmp_path, family):
    with LocalEngine(seeded_bases(family), tensor_parallel=2) as engine:
        cases = {name: asked(engine, name, tmp_path) for name in RECORDED if name.startswith(f"{family}/")}
        check_in_one_batch(engine, family, cases, tmp_path)


def test_a_neighbour_that_changes_the_norms_does_not_reach_a_bottleneck(seeded_engines, tmp_path):
    engine = seeded_engines("bert")
    config = peft.LoraConfig(r=2, target_modules=["dense"], modules_to_save=["LayerNorm"])
    neighbour = Case(engine, "fill-mask", make_adapter(engine.model, tmp_path, "fill-mask", config=config))
    pfeiffer = asked(engine, "bert/pfeiffer", tmp_path)
    engine.make_resident([neighbour.digest, pfeiffer.digest])
    with engine.paused():
        checks = [pfeiffer.start(), neighbour.start(TEXTS[0])]
    for check in checks:
        check()


def test_only_sequences_with_bottlenecks_leave_the_fused_blocks(seeded_engines, tmp_path, monkeypatch):
    engine = seeded_engines("bert")
    if not engine.base.backbone._fused:
        pytest.skip("The C kernels are not built.")
    unfused, plan = [], PackedBackbone._plan_unfused
    monkeypatch.setattr(
        PackedBackbone,
        "_plan_unfused",
        lambda self, batch, adapters, watches: (
            unfused.extend(adapters) or plan(self, batch, adapters, watches)
        ),
    )
    cases = [asked(engine, f"bert/{name}", tmp_path) for name in ("houlsby", "old-lora", "ia3")]
    with engine.paused():
        checks = [case.start(count=1) for case in cases]
    for check in checks:
        check()
    assert [len(adapter.bottlenecks) for adapter in unfused] == [4]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_chunked_prompts_the_prefix_cache_and_swapping(seeded_bases, tmp_path, family):
    """The cache holds one adapter at a time, and a prompt's pages are reused by its own adapter alone."""
    names = [f"{family}/houlsby-no-head", {"gpt2": "gpt2/tied-head", "llama": "llama/adapter-plus"}[family]]
    settings = {"max_batch_tokens": 8, "kv_page_tokens": 4, "adapter_cache_bytes": 14_000}
    with LocalEngine(seeded_bases(family), **settings) as engine:
        cases = [asked(engine, name, tmp_path) for name in names]
        assert sum(engine.load(case.digest).spec.nbytes for case in cases) > 14_000
        computed = []
        for case in cases * 2:
            case.start()()
            computed.append(sum(engine.engine.take_stats().observations["batch_tokens"]))
        assert computed[0] == computed[1] and computed[2] == computed[3] < computed[0] - 16
        Case(engine, WRITE).start(LONG)()


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_a_quantized_base_gives_the_same_answer_alone_and_in_company(seeded_engines, tmp_path, quantization):
    engine = seeded_engines("bert", quantization=quantization)
    cases = [asked(engine, f"bert/{name}", tmp_path) for name in ("houlsby", "post-add", "old-lora")]
    for case in cases:
        case.start(tolerance=0.05 if quantization == "int8" else 0.4)()

    def scores(call):
        return {one["label"]: one["score"] for one in call.result()}

    alone = [scores(engine.start(CLASSIFY, LONG, digest=case.digest)) for case in cases]
    with engine.paused():
        calls = [engine.start(CLASSIFY, LONG, digest=case.digest) for case in cases]
    assert [scores(call) for call in calls] == [pytest.approx(one, abs=2e-3) for one in alone]


def test_a_head_says_how_its_scores_are_made(seeded_engines, tmp_path):
    engine = seeded_engines("bert")
    functions = {"houlsby": lambda x: x.softmax(0), "adapter-plus": torch.sigmoid, "uneven": lambda x: x}
    for name, function in functions.items():
        case = asked(engine, f"bert/{name}", tmp_path)
        assert list(case.report.labels) == recorded()[f"bert/{name}"]["labels"]
        scores = {one["label"]: one["score"] for one in engine.ask(CLASSIFY, LONG, digest=case.digest)}
        expected = function(torch.tensor(case.answers[1])).tolist()
        assert [scores[label] for label in case.report.labels] == pytest.approx(expected, abs=1e-4)
