"""The outside programs that check the deployment files."""

import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.server import ROOT

DEPLOY = ROOT / "deploy"


def prometheus_settings(key_file):
    """The shipped ones, with the paths that they have outside the container."""
    settings = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    settings["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["authorization"]["credentials_file"] = str(key_file)
    return settings


def lacking(what):
    (pytest.fail if os.environ.get("LORAMUX_REQUIRE_SERVICES") == "1" else pytest.skip)(f"needs {what}")


def find(program):
    return shutil.which(program) or lacking(f"the program {program}")


def attempt(program, *arguments, **options):
    command = [find(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})


def run(program, *arguments, **options):
    """Returns its standard output. Fails if it does."""
    result = attempt(program, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
