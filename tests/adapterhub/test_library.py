"""Against the `adapters` library itself. The first run installs it, in an environment of its own."""

import pytest
import torch

from loramux.errors import InvalidAdapter
from tests.adapterhub import library
from tests.adapterhub.answers import Asked, check_in_one_batch
from tests.adapterhub.cases import ANSWER, CASES, CLASSIFY, FAMILIES, FILL, RECORDED, TAG, WRITE
from tests.adapterhub.record import record, recorded, restore
from tests.support.engines import LocalEngine
from tests.training.samples import train, write_rows

pytestmark = [pytest.mark.large, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder of every case's files, and what the library said of each."""
    folder = tmp_path_factory.mktemp("made")
    return folder, record(folder, CASES)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_case_matches_in_one_batch(made, seeded_engines, tmp_path, family, kernels):
    (folder, results), engine = made, seeded_engines(family, kernels=kernels)
    cases = {
        name: Asked(engine, case["task"], folder / name, results[name]["answers"])
        for name, case in CASES.items()
        if name.startswith(f"{family}/")
    }
    check_in_one_batch(engine, family, cases, tmp_path)


@pytest.mark.parametrize("name", RECORDED)
def test_the_record_is_what_the_library_gives(made, name):
    fresh, kept = made[1][name], recorded()[name]
    assert (fresh["files"], fresh["tensors"]) == (kept["files"], kept["tensors"])
    torch.testing.assert_close(fresh["answers"], kept["answers"], rtol=0, atol=2e-5)


def test_the_library_loads_what_is_stored(seeded_engines, tmp_path):
    jobs = {}
    for name in RECORDED:
        engine, case = seeded_engines(name.split("/")[0], kernels="auto"), CASES[name]
        stored = engine.stored(engine.upload(restore(name, tmp_path / name)))
        options = {key: case[key] for key in ("static", "labels") if key in case}
        jobs[name] = library.job(engine.model, stored, case["task"], **options)
    for name, result in library.run(jobs).items():
        torch.testing.assert_close(result["answers"], recorded()[name]["answers"], rtol=0, atol=2e-5)


def test_what_the_library_makes_and_is_not_served_is_refused_by_name(seeded_engines, tmp_path):
    causes = {
        "compacter": "Compacter",
        "compacter++": "Compacter",
        "seq_bn_inv": "invertible adapter",
        "prefix_tuning": "prefix tuning",
        "prompt_tuning": "prompt tuning",
        "mam": "MAM",
        "unipelt": "UniPELT",
        "loreft": "ReFT",
    }
    changes = {name: {"reduction_factor": 16} for name in ("compacter", "compacter++")}
    engine = seeded_engines("bert", kernels="auto")
    library.run(
        {
            name: library.job(
                engine.model, tmp_path / name, CLASSIFY, method=[name, changes.get(name, {})], only_make=True
            )
            for name in causes
        }
    )
    for name, cause in causes.items():
        with pytest.raises(InvalidAdapter, match=cause):
            engine.upload(tmp_path / name)


def test_what_loramux_trains_loads_in_the_library_and_answers_alike(seeded_engines, tmp_path):
    runs = [(family, task) for family in FAMILIES for task in (CLASSIFY, TAG)]
    runs += [("bert", FILL), ("gpt2", WRITE), ("llama", WRITE), ("roberta", "multi-label")]
    jobs, labels = {}, {}
    for number, (family, task) in enumerate(runs):
        base, name, data = seeded_engines(family, kernels="auto").model, f"{family}/{task}", None
        (tmp_path / name).mkdir(parents=True)
        if task == "multi-label":
            rows = [{"text": "milk and a card", "labels": ["milk", "card"]}, {"text": "a", "labels": []}]
            task, data = CLASSIFY, write_rows(tmp_path / "rows.jsonl", rows * 8)
        flags = ("--method", "houlsby", "--epochs", 1, "--learning-rate", 0.02, "--rank", 3 + number)
        labels[name] = train(task, base, tmp_path / name, *flags, data=data)["labels"]
        static = "AutoModelForMaskedLM" if task == FILL else None  # This base's class has no flex head.
        jobs[name] = library.job(base, tmp_path / name / "adapter", task, static=static)
    for name, result in library.run(jobs).items():
        engine = seeded_engines(name.split("/")[0], kernels="auto")
        print(name)  # shown if it fails
        assert result.get("labels", []) == labels[name]
        Asked(engine, jobs[name]["task"], jobs[name]["folder"], result["answers"]).start()()


@pytest.mark.parametrize(
    ("family", "base"),
    [
        ("bert", "google-bert/bert-base-uncased"),
        ("roberta", "FacebookAI/roberta-base"),
        ("distilbert", "distilbert/distilbert-base-uncased"),
        ("gpt2", "distilbert/distilgpt2"),
    ],
)
def test_real_checkpoints(tmp_path, family, base):
    """The adapters' weights are random, and small enough that the base still does most of the work."""
    cases = {name: CASES[f"{family}/{name}"] for name in ("houlsby", "pfeiffer", "parallel")}
    cases = {name: case for name, case in cases.items() if family != "gpt2" or case["task"] != ANSWER}
    jobs = {name: library.job(base, tmp_path / name, scale=0.2, **case) for name, case in cases.items()}
    results = library.run(jobs)
    with LocalEngine(base, max_batch_tokens=4096) as engine:
        asked = {
            name: Asked(engine, case["task"], tmp_path / name, results[name]["answers"])
            for name, case in cases.items()
        }
        check_in_one_batch(engine, family, asked, tmp_path)
