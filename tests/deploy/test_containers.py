"""The Dockerfile, its health check and the Compose files, as far as they can be checked without an engine."""

import configparser
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from loramux.config import load_config
from tests.deploy.programs import DEPLOY, run
from tests.support.server import ROOT, free_port

PLAIN = {name: value for name, value in os.environ.items() if not name.startswith(("LORAMUX_", "HF_TOKEN"))}


def compose(*more_files, **variables):
    flags = [part for name in ("compose.yaml", *more_files) for part in ("--file", DEPLOY / name)]
    return json.loads(run("docker-compose", *flags, "config", "--format=json", env=PLAIN | variables))[
        "services"
    ]


def test_the_dockerfile_passes_its_linter(tmp_path):
    offline = [
        "--skip-check-update",
        "--skip-version-check",
        "--disable-telemetry",
        f"--cache-dir={tmp_path}",
    ]
    [result] = json.loads(run("trivy", "config", *offline, "--format=json", "Dockerfile"))["Results"]
    assert [each["Message"] for each in result.get("Misconfigurations", [])] == []
    assert result["MisconfSummary"]["Successes"] > 20


def test_compose_publishes_on_loopback_and_mounts_files_that_exist():
    services = compose()
    assert set(services) == {"loramux", "prometheus", "grafana"}
    published = {
        (port["host_ip"], port["target"]) for each in services.values() for port in each.get("ports", [])
    }
    assert published == {("127.0.0.1", port) for port in (8000, 8001, 3000)}
    mounts = [mount for each in services.values() for mount in each["volumes"] if mount["type"] == "bind"]
    assert len(mounts) == 5
    assert all(Path(mount["source"]).exists() for mount in mounts)


@pytest.mark.parametrize("key", [None, "secret"])
def test_composes_variables_are_settings_that_prometheus_agrees_with(key, monkeypatch):
    services = compose(**({"LORAMUX_ADMIN_KEY": key} if key else {}))
    for name, value in services["loramux"]["environment"].items():
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    config = load_config(flags={"host": "0.0.0.0"})
    assert (config.admin_key and config.admin_key.get_secret_value()) == key
    [job] = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"loramux:{config.metrics_port}"]}]

    assert job["authorization"]["credentials_file"] == str(config.metrics_key_file)
    folder = str(config.metrics_key_file.parent)
    writer, reader = (
        [mount["source"] for mount in services[name]["volumes"] if mount["target"] == folder]
        for name in ("loramux", "prometheus")
    )
    assert writer == reader != []
    image = (ROOT / "Dockerfile").read_text()
    assert re.search(f"install -d -o loramux -g loramux .*{folder}", image)
    assert services["prometheus"]["group_add"] == re.findall(r"groupadd --gid (\d+)", image)


@pytest.mark.parametrize("key", [None, "secret"])
def test_composes_grafana_asks_for_the_admin_key_if_there_is_one(key):
    variables = compose(**({"LORAMUX_ADMIN_KEY": key} if key else {}))["grafana"]["environment"]
    file = configparser.ConfigParser()
    file.read(DEPLOY / "grafana" / "grafana.ini")

    def setting(section, name):
        """As Grafana reads it: a variable beats the file, unless it is empty."""
        variable = f"GF_{section}_{name}".replace(".", "_").upper()
        return variables[variable] or file.get(section, name, fallback=None)

    assert setting("security", "admin_password") == key
    assert {
        setting("auth.anonymous", "enabled"),
        setting("auth", "disable_login_form"),
        setting("security", "disable_initial_admin_creation"),
    } == {"false" if key else "true"}


def test_the_gpu_file_builds_for_cuda_and_asks_for_a_card():
    service = compose("compose.gpu.yaml")["loramux"]
    assert service["build"]["args"] == {"DEVICE": "cuda"}
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_the_health_check_tells_a_server_from_none(server):
    def probe(port):
        variables = PLAIN | {"LORAMUX_HOST": "0.0.0.0", "LORAMUX_HTTP_PORT": str(port)}
        command = [sys.executable, "-m", "loramux.serving.probe"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    assert probe(server.http_port).returncode == 0
    for port in (free_port(), server.metrics_port):  # no answer, and one that is not 200
        result = probe(port)
        assert (result.returncode, result.stderr[:10]) == (1, "Not ready:")
