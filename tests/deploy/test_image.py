"""Builds the Dockerfile for CPU with buildah, which needs no engine, and serves from the image. Needs root.

Where no registry is in reach, LORAMUX_BUILD_FLAGS gives more flags for `buildah build`, such as another
`--build-arg BASE=...`. LORAMUX_IMAGE names an image already built, in place of building one.
"""

import json
import os
import shlex
import shutil
import subprocess
import uuid

import httpx
import psutil
import pytest

from tests.deploy.programs import attempt, find, lacking, run
from tests.support.models import make_adapter
from tests.support.reference import Reference
from tests.support.server import ADMIN_KEY, Endpoint, kill_all, living, wait_for

TEXT = "My card has not arrived."
ISOLATION = "--isolation=chroot"  # which works inside a container too

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def image():
    if os.geteuid() != 0:
        lacking("root")
    if given := os.environ.get("LORAMUX_IMAGE"):
        yield given
        return
    name = f"localhost/loramux-test:{uuid.uuid4().hex}"
    flags = shlex.split(os.environ.get("LORAMUX_BUILD_FLAGS", ""))
    run("buildah", "build", ISOLATION, "--format=docker", f"--tag={name}", *flags, ".")
    yield name
    run("buildah", "rmi", name)


@pytest.fixture(scope="module")
def config(image):
    return json.loads(run("buildah", "inspect", "--type=image", image))["Docker"]["config"]


@pytest.fixture(scope="module")
def inside(image):
    """`inside(command, ...)` gives buildah's arguments for running it in a container, as the image's user."""
    container = run("buildah", "from", "--pull-never", image).strip()

    def arguments(command, *flags, **variables):
        given = [f"--env={name}={value}" for name, value in variables.items()]
        return ["run", ISOLATION, *flags, *given, container, "--", *command]

    yield arguments
    run("buildah", "rm", container)


def test_it_runs_as_a_plain_user_who_cannot_change_the_program(inside):
    script = "id -u; test -w /opt/loramux/bin/loramux || echo fixed; cat ~/ray_bootstrap_config.yaml"
    assert run("buildah", *inside(["bash", "-c", script])).split() == ["10001", "fixed", "{}"]


def test_it_has_the_kernels_and_the_cluster_modes_libraries(inside):
    script = (
        "import boto3, psycopg, loramux.app, loramux.engine.kernels.cpu.library as k; print(*k.available())"
    )
    from loramux.engine.kernels.cpu import library

    assert run("buildah", *inside(["python", "-c", script])).split() == list(library.available())


def test_it_will_not_serve_without_a_key(inside, config):
    result = attempt("buildah", *inside(config["Entrypoint"] + config["Cmd"]))
    assert result.returncode != 0
    assert "Set LORAMUX_ADMIN_KEY" in result.stderr


def test_its_command_serves_passes_its_health_check_and_stops_cleanly(inside, config, base_paths, tmp_path):
    model = shutil.copytree(base_paths["bert"], tmp_path / "bert")
    for path in [model, *model.iterdir()]:
        path.chmod(0o755)
    adapter = make_adapter(model, tmp_path / "adapter")
    server = Endpoint()
    variables = {
        "LORAMUX_HOST": "127.0.0.1",  # It shares this machine's network.
        "LORAMUX_HTTP_PORT": server.http_port,
        "LORAMUX_GRPC_PORT": server.grpc_port,
        "LORAMUX_METRICS_PORT": server.metrics_port,
        "LORAMUX_ADMIN_KEY": ADMIN_KEY,
        "LORAMUX_BASES__BERT__MODEL": "/mnt",
        "LORAMUX_QUANTIZATION": "none",
    }
    health_check = inside(config["Healthcheck"]["Test"][1:], **variables)
    assert attempt("buildah", *health_check).returncode != 0

    shared_memory = tmp_path / "shm"
    shared_memory.mkdir()
    shared_memory.chmod(0o1777)
    mounts = [f"--volume={model}:/mnt:ro", f"--volume={shared_memory}:/dev/shm"]
    command = [find("buildah"), *inside(config["Entrypoint"] + config["Cmd"], *mounts, **variables)]
    log = tmp_path / "log"
    with log.open("wb") as output:
        container = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        wait_for(lambda: server.is_ready() or container.poll() is not None, 240, "the server")
        assert container.poll() is None, log.read_text()
        run("buildah", *health_check)
        tenant = server.new_tenant()
        tenant.upload("intent", "bert", adapter)
        [labels] = tenant.http.post("/v1/models/intent/text-classification", json={"inputs": TEXT}).json()
        scores = [each["score"] for each in sorted(labels, key=lambda each: each["label"])]
        assert scores == pytest.approx(
            Reference(model, "text-classification", adapter).classify(TEXT), abs=1e-4
        )
        assert tenant.http.get("/").status_code == httpx.codes.OK  # The console's files were packaged.

        [init] = [each for each in container.children(recursive=True) if each.name() == "tini"]
        processes = init.children(recursive=True)
        assert {each.uids().real for each in processes} == {10001}
        init.terminate()
        assert container.wait(90) == 0
        assert not living(processes)
    finally:
        server.close_clients()
        if container.poll() is None:
            kill_all([container, *container.children(recursive=True)])
