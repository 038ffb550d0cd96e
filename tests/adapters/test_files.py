"""The forms in which people save an adapter all load to the same answers."""

import codecs
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapter_files import WEIGHTS, edit_config, edit_tensors, pickle_weights, rename
from tests.support.engines import LocalEngine
from tests.support.models import make_adapter
from tests.support.parity import TEXTS, Case, check_together
from tests.support.reference import Reference

TASK = "text-classification"


@pytest.fixture(scope="module")
def engine(engines):
    return engines("bert")


@pytest.fixture(scope="module")
def original(engine, tmp_path_factory):
    return make_adapter(engine.model, tmp_path_factory.mktemp("original"), labels=12)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def as_saved_on_cuda(folder):
    pickle_weights(folder)
    file = folder / "adapter_model.bin"
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            if name.endswith("data.pkl"):
                assert b"\x03\x00\x00\x00cpu" in content
                content = content.replace(b"\x03\x00\x00\x00cpu", b"\x06\x00\x00\x00cuda:0")
            archive.writestr(name, content)


def with_six_keys(folder):
    settings = json.loads((folder / "adapter_config.json").read_text())
    keys = ("peft_type", "task_type", "r", "lora_alpha", "target_modules", "lora_dropout")
    (folder / "adapter_config.json").write_text(json.dumps({key: settings[key] for key in keys}))


def encoded(encoding):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_bytes(codecs.encode(file.read_text().replace("\n", "\r\n"), encoding))

    return change


FORMS = {
    "pickle": pickle_weights,
    "old pickle": lambda f: pickle_weights(f, _use_new_zipfile_serialization=False),
    "pickle from CUDA": as_saved_on_cuda,
    "safetensors beside a stale pickle": lambda f: (f / "adapter_model.bin").write_bytes(b"stale"),
    "six keys": with_six_keys,
    "BOM": encoded("utf-8-sig"),
    "UTF-16": encoded("utf-16"),
    "unknown keys that are off": lambda f: edit_config(f, new_option=None, other=False, more={}),
    "float alpha and null patterns": lambda f: edit_config(
        f, lora_alpha=8.0, rank_pattern=None, alpha_pattern=None
    ),
    "no base name": lambda f: edit_config(f, base_model_name_or_path=None),
    "dotted and absent targets": lambda f: edit_config(
        f, target_modules=["self.query", "self.value", "q_proj"]
    ),
    "bias named but not saved": lambda f: edit_config(f, bias="all"),
    "no task, with auto_mapping": lambda f: edit_config(
        f,
        task_type=None,
        modules_to_save=None,
        auto_mapping={"base_model_class": "BertForSequenceClassification"},
    ),
    "repeated and absent modules": lambda f: edit_config(
        f, modules_to_save=["classifier", "classifier", "pooler", "x"]
    ),
    "adapter name in keys": lambda f: [rename(f, f"lora_{m}.", f"lora_{m}.default.") for m in "AB"],
    "compiled": lambda f: rename(f, "base_model.model.", "_orig_mod.base_model.model._orig_mod."),
    "wrapped head": lambda f: rename(f, "classifier.", "classifier.modules_to_save.default."),
    "base_layer": lambda f: rename(f, "classifier.", "classifier.base_layer."),
}


@pytest.mark.parametrize("form", FORMS)
def test_form(engine, original, folder, form):
    FORMS[form](folder)
    case = Case(engine, TASK, original, uploaded=folder)
    check_together(engine, [case], TEXTS[:1])
    stored = Reference(engine.model, TASK, engine.stored(case.digest))
    assert stored.classify(TEXTS[0]) == case.reference.classify(TEXTS[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_pickles(engine, folder, dtype):
    pickle_weights(folder, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    Case(engine, TASK, folder).check()


def test_the_same_adapter_in_another_form_is_stored_the_same(engine, original, folder):
    pickle_weights(folder)
    edit_config(folder, target_modules=["value", "query"])
    first, second = (engine.stored(engine.upload(source)) for source in (original, folder))
    assert {f.name: f.read_bytes() for f in first.iterdir()} == {
        f.name: f.read_bytes() for f in second.iterdir()
    }


@pytest.mark.parametrize(
    ("task", "family"), [(TASK, "roberta"), (TASK, "distilbert"), (TASK, "gpt2"), ("fill-mask", "bert")]
)
def test_with_no_task_named_the_tensors_say_what_it_is(engines, tmp_path, task, family):
    engine = engines(family)
    reference = Reference(engine.model, task, make_adapter(engine.model, tmp_path, task))
    edit_config(tmp_path, task_type=None, auto_mapping=None, modules_to_save=None)
    Case(engine, task, tmp_path, reference=reference).check()


@pytest.mark.parametrize("task", [TASK, "token-classification"])
def test_task_settles_a_head_that_could_be_either(engine, folder, task):
    edit_config(folder, task_type=None)
    digest = engine.upload(folder, task=task)
    assert task in engine.report.tasks
    Case(engine, task, engine.stored(digest)).check()


def test_labels(engine, folder):
    engine.upload(folder)
    assert engine.report.labels == tuple(f"LABEL_{index}" for index in range(12))
    assert ["no label names" in notice for notice in engine.report.notices] == [True]

    names = [f"class {index}" for index in range(12)]
    (folder / "config.json").write_text(
        json.dumps({"id2label": {str(i): n for i, n in enumerate(names)}}, sort_keys=True)
    )
    best = engine.ask(TASK, "hello", digest=engine.upload(folder))[0]["label"]
    assert best == names[torch.tensor(Reference(engine.model, TASK, folder).classify("hello")).argmax()]
    assert (engine.report.labels, engine.report.notices) == (tuple(names), ())

    engine.upload(engine.stored(engine.upload(folder, labels=names[::-1])))
    assert engine.report.labels == tuple(names[::-1])


@pytest.mark.parametrize("name", ["unsloth/llama-3-8b-bnb-4bit", "/content/model", "C:\\models\\bert"])
def test_another_base_name_gives_a_notice(engine, folder, name):
    edit_config(folder, base_model_name_or_path=name)
    engine.upload(folder)
    assert any(repr(name) in notice for notice in engine.report.notices)


def test_an_untrained_adapter_loads_with_a_notice(engine, folder):
    edit_tensors(folder, lambda tensors: {n: t * ("lora_B" not in n) for n, t in tensors.items()})
    Case(engine, TASK, folder).check()
    assert any("no effect" in notice for notice in engine.report.notices)


def test_a_resident_adapter_takes_no_more_than_its_tensors(engine, original):
    adapter = engine.load(engine.upload(original))
    tensors = load_file(original / WEIGHTS).values()
    # Beside its table, each tensor starts on a cache line.
    assert adapter.buffer.nbytes == sum(-(-part.nbytes // 64) * 64 for part in (adapter.spec.table, *tensors))


@pytest.mark.skipif("PUBLISHED_ADAPTERS" not in os.environ, reason="PUBLISHED_ADAPTERS names no folder")
@pytest.mark.parametrize(
    ("base", "tasks"),
    [
        ("google-bert/bert-base-uncased", {"bert-tasknull-bin": TASK}),
        (
            "openai-community/gpt2",
            {"gpt2-seqcls-cproj": TASK, "gpt2-causal-ckpt-extratargets": "text-generation"},
        ),
    ],
)
def test_adapters_as_other_people_published_them(base, tasks):
    with LocalEngine(base) as engine:
        cases = [
            Case(engine, task, Path(os.environ["PUBLISHED_ADAPTERS"], name)) for name, task in tasks.items()
        ]
        check_together(engine, cases, ["This film was a delight.", "The battery died after two days, and"])
