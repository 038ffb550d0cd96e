"""The forms in which AdapterHub's folders come, what is stored, and what is refused."""

import json
import shutil

import pytest
import torch

from loramux.errors import InvalidAdapter
from tests.adapterhub.answers import LONG, Asked
from tests.adapterhub.cases import CLASSIFY
from tests.adapterhub.record import recorded, restore
from tests.cli.invoking import Cli

CONFIG, HEAD = "adapter_config.json", "head_config.json"
WEIGHTS, HEAD_WEIGHTS = "pytorch_adapter.bin", "pytorch_model_head.bin"
UP = "bert.encoder.layer.0.output.adapters.mine.adapter_up.weight"


def outer(file=CONFIG, **changes):
    return lambda folder: (folder / file).write_text(json.dumps(read(folder / file) | changes))


def setting(file=CONFIG, **changes):
    return lambda folder: outer(file, config=read(folder / file)["config"] | changes)(folder)


def tensors(change, file=WEIGHTS):
    return lambda folder: torch.save(change(torch.load(folder / file)), folder / file)


def renamed(old, new):
    return tensors(lambda saved: {name.replace(old, new): tensor for name, tensor in saved.items()})


def read(file):
    return json.loads(file.read_text())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def engine(seeded_engines):
    return seeded_engines("bert")


@pytest.fixture
def folder(tmp_path):
    return restore("bert/houlsby", tmp_path / "adapter")


FORMS = {
    "trained on the bare backbone": [renamed("bert.", "")],
    "adapter-transformers 1": [
        renamed("attention.output.adapters", "attention.output.attention_text_task_adapters"),
        renamed("output.adapters", "output.layer_text_task_adapters"),
        setting(invertible_adapter={"block_type": "nice"}),
        outer(type="text_task"),
        outer(HEAD, model_class="BertModelWithHeads"),
    ],
    "beside a head whose name starts alike": [
        tensors(lambda saved: saved | {"heads.mine2.1.weight": torch.ones(2, 64)}, HEAD_WEIGHTS)
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_another_form_gives_the_same_answers(engine, folder, form):
    for change in FORMS[form]:
        change(folder)
    Asked(engine, CLASSIFY, folder, recorded()["bert/houlsby"]["answers"]).start(count=1)()


FAULTS = {
    "Compacter": (setting(phm_layer=True), "`phm_layer`.*Compacter"),
    "invertible": (setting(inv_adapter="nice"), "`inv_adapter`.*an invertible adapter"),
    "gating": (setting(use_gating=True), "UniPELT"),
    "prefix tuning": (setting(architecture="prefix_tuning"), "prefix tuning"),
    "a union with ReFT": (
        outer(config={"architecture": "union", "configs": [{"architecture": "reft"}]}),
        "ReFT",
    ),
    "VeRA": (outer(config={"architecture": "lora", "vera_d": 0.1, "vera_b": 0}), "VeRA"),
    "a new setting": (setting(novel=True), "novel"),
    "an activation with weights": (setting(non_linearity="prelu"), "activation 'prelu'"),
    "a method by name": (outer(config="pfeiffer"), "`config`"),
    "another family": (outer(model_type="roberta"), "for a 'roberta' model"),
    "another kind of head": (setting(HEAD, head_type="multiple_choice"), "'multiple_choice' is not served"),
    "another class's head": (
        outer(HEAD, config=None, model_class="BertForMultipleChoice"),
        "ForMultipleChoice",
    ),
    "a language head of another shape": (setting(HEAD, head_type="masked_lm"), "`layer_norm`.*must be True"),
    "a head's layer too few": (setting(HEAD, layers=3), "has 3 layers, and the file holds 2"),
    "a label too few": (setting(HEAD, label2id={"a": 0, "b": 1}, id2label=None), "2 labels.*has 3"),
    "a head with no config": (lambda folder: (folder / HEAD).unlink(), "came without head_config.json"),
    "a head with no weights": (lambda folder: (folder / HEAD_WEIGHTS).unlink(), "no model_head.safetensors"),
    "tensors that the config leaves out": (setting(leave_out=[1]), "fit no layer"),
    "a missing tensor": (tensors(lambda saved: {n: t for n, t in saved.items() if n != UP}), "missing"),
    "another hidden size": (tensors(lambda saved: saved | {UP: torch.ones(32, 4)}), "another base"),
    "the base's own tensor": (
        tensors(lambda saved: saved | {"bert.encoder.layer.0.output.dense.bias": torch.ones(64)}),
        "the base's own",
    ),
    "overflow once scaled": (
        lambda folder: [setting(scaling=1e20)(folder), tensors(lambda t: t | {UP: t[UP] * 1e30})(folder)],
        "Once scaled",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_refusal_names_its_cause(engine, folder, fault):
    damage, cause = FAULTS[fault]
    damage(folder)
    with pytest.raises(InvalidAdapter, match=cause):
        engine.upload(folder)


def test_a_family_with_no_place_for_bottlenecks_is_refused(engines, folder):
    for file in (CONFIG, HEAD):
        outer(file, model_type="t5")(folder)
    with pytest.raises(InvalidAdapter, match="not served on t5 models"):
        engines("t5").upload(folder)


def test_what_is_stored_keeps_its_labels_and_is_stored_again_as_the_same_bytes(engine, folder):
    first = engine.upload(folder, labels=["c", "b", "a"])
    assert read(engine.stored(first) / HEAD)["config"]["label2id"] == {"c": 0, "b": 1, "a": 2}
    second = engine.upload(engine.stored(first))
    assert (engine.report.method, engine.report.labels) == ("ADAPTERHUB_BOTTLENECK", ("c", "b", "a"))
    assert contents(engine.stored(second)) == contents(engine.stored(first))
    assert engine.ask(CLASSIFY, LONG, digest=second) == engine.ask(CLASSIFY, LONG, digest=first)


def test_merge_says_why_it_cannot(seeded_bases, folder, tmp_path):
    outcome = Cli()("merge", folder, "--base", seeded_bases("bert"), "--out", tmp_path / "merged")
    assert "no plain checkpoint can hold" in outcome.error


def test_an_archive_is_uploaded_and_another_checkpoints_name_is_refused(tenant, base_paths, folder, tmp_path):
    (sent := tmp_path / "sent").mkdir()
    shutil.make_archive(str(sent / "adapter"), "zip", folder)
    assert tenant.upload("mine", "bert", sent)["labels"] == ["no", "maybe", "yes"]
    outer(model_name=f"acme/{base_paths['bert'].name}-instruct")(folder)
    assert "allow_other_base" in tenant.try_upload("mine", "bert", folder).text
