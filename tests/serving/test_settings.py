"""Settings, and what is worked out from them."""

import dataclasses
import re

import pytest

from loramux.config import BaseConfig, Config, RequestLimits, StoreConfig, TenantDefaults, load_config
from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError
from loramux.serving import pinning
from loramux.serving.scaling import gpu_shares, replica_settings
from tests.support.server import ROOT

pytestmark = pytest.mark.usefixtures("no_variables")


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    file = tmp_path / "loramux.yaml"
    file.write_text("{http_port: 1, grpc_port: 2, metrics_port: 3, limits: {max_inputs: 4, max_rank: 5}}")
    variables = {
        "HTTP_PORT": "10",
        "GRPC_PORT": "20",
        "LIMITS__MAX_RANK": "50",
        "ADMIN_KEY": "123\n",
        "URL": "x",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"LORAMUX_{name}", value)
    config = load_config(file, {"http_port": 100})
    assert (config.http_port, config.grpc_port, config.metrics_port) == (100, 20, 3)
    assert (config.limits.max_inputs, config.limits.max_rank) == (4, 50)
    assert config.admin_key.get_secret_value() == "123"
    assert "123" not in repr(config)


def test_the_quantization_flag_beats_a_base_in_the_file():
    file = {
        "quantization": "int8",
        "bases": {"a": {"model": "x", "quantization": "nf4"}, "b": {"model": "y"}},
    }
    for flags, expected in [({}, ["nf4", "int8"]), ({"quantization": "none"}, ["none", "none"])]:
        config = load_config(file, flags)
        assert [config.engine_settings(base).quantization for base in "ab"] == expected


def test_the_examples_come_only_with_the_default_bases():
    assert (list(load_config().bases), load_config().examples) == (["bert", "smollm"], True)
    assert not load_config({"bases": {"bert": {"model": "x"}}}).examples


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"hots": "x"}, "Unknown setting `hots`"),
        ({"bases": {"a": {"model": "x", "replicas": {"mx": 2}}}}, "Unknown setting `bases.a.replicas.mx`"),
        ({"bases": {"a": {"model": "x", "replicas": {"min": 3, "max": 2}}}}, "min (3) is above max (2)"),
        ({"bases": {"a": {}}}, "`bases.a.model`"),
        ({"bases": {"a/b": {"model": "x"}}}, "`bases.a/b`"),
        ({"bases": ["a"]}, "`bases`"),
        ({"grpc_port": 8000}, "must differ"),
        ({"host": "0.0.0.0"}, "--allow-anonymous"),
        ({"admin_key": ""}, "`admin_key`"),
        ({"host": "", "admin_key": "key"}, "`host`: it is empty"),
        ({"data_dir": ""}, "`data_dir`: it is empty"),
        ({"drain_seconds": float("nan")}, "`drain_seconds`"),
    ],
)
def test_a_bad_setting_is_named(values, expected):
    with pytest.raises(StartupError, match=re.escape(expected)):
        load_config(values)


def test_every_engine_setting_can_be_set_and_every_setting_is_documented():
    settable = {*BaseConfig.model_fields, *RequestLimits.model_fields}
    assert {field.name for field in dataclasses.fields(EngineSettings)} <= settable
    page = (ROOT / "docs" / "configuration.md").read_text()
    sections = (Config, BaseConfig, StoreConfig, RequestLimits, TenantDefaults)
    assert [name for section in sections for name in section.model_fields if f"{name}`" not in page] == []


@pytest.mark.parametrize(
    ("bases", "gpus", "expected"),
    [
        ([{}, {}], 0, [0, 0]),
        ([{}, {}], 1, [0.5, 0.5]),
        ([{}, {}], 8, [1, 1]),
        ([{"replicas": 2}, {}], 2, [0.5, 0.5]),
        ([{}, {}, {}], 1, [0.333] * 3),
        ([{"gpus": 0.75}, {}, {"device": "cpu"}], 1, [0.75, 0.25, 0]),
        ([{"device": "cuda"}, {}], 0, [1, 0]),
    ],
)
def test_gpus_are_shared_evenly(bases, gpus, expected):
    config = load_config(
        {"bases": {f"base{index}": {"model": "x", **base} for index, base in enumerate(bases)}}
    )
    assert list(gpu_shares(config, gpus).values()) == expected


def test_a_base_that_is_given_a_gpu_may_not_fall_back_to_the_cpu():
    config = load_config({"bases": {"a": {"model": "x"}, "b": {"model": "x", "gpu_memory_fraction": 0.3}}})
    found = [replica_settings(config, *given) for given in (("a", 0.5), ("b", 0.5), ("a", 0))]
    assert [(s.device, s.gpu_memory_fraction) for s in found] == [
        ("cuda", 0.45),
        ("cuda", 0.3),
        ("auto", 0.9),
    ]


def test_a_restart_keeps_a_base_on_its_first_commit(tmp_path, monkeypatch):
    def revision_when_the_hub_says(commit, **base):
        monkeypatch.setattr(pinning, "locate", lambda *_: Checkpoint(tmp_path, commit))
        config = load_config({"data_dir": tmp_path, "bases": {"bert": {"model": "owner/model", **base}}})
        return pinning.pinned_revision(config, "bert")

    assert revision_when_the_hub_says("a" * 40) == "a" * 40
    assert revision_when_the_hub_says("b" * 40) == "a" * 40
    assert revision_when_the_hub_says("b" * 40, revision="v2") == "b" * 40
    assert revision_when_the_hub_says("b" * 40, revision="c" * 40) == "c" * 40
