"""Runs ray_service_checks.py where Ray can have a pod's settings, and traces whom it tries to reach. Needs root."""

import ipaddress
import os
import re
import socket
import sys

import pytest

from tests.deploy.programs import find, lacking, run
from tests.deploy.ray_pods import POD_ADDRESS

# `ray start` connects a UDP socket there to learn its own address, even when told it, and sends nothing.
# The one setting that stops it also stops workers from joining.
ROUTE_LOOKUP = "8.8.8.8"

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]


def test_the_rendered_ray_service_serves_and_asks_no_metadata_address_or_name_server(tmp_path):
    if os.geteuid() != 0:
        lacking("root")
    ip, trace, hosts = find("ip"), tmp_path / "trace", tmp_path / "hosts"
    # A kubelet lists the pod's address too. With that, any question to a name server is about someone else.
    hosts.write_text(f"127.0.0.1 localhost\n{POD_ADDRESS} {socket.gethostname()}\n")
    network = (
        f"{ip} link set lo up && {ip} address add {POD_ADDRESS}/32 dev lo"
        f' && mount --bind {hosts} /etc/hosts && exec "$@"'
    )
    strace = [find("strace"), "--follow-forks", "--seccomp-bpf", "--trace=connect", f"--output={trace}"]
    checks = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/deploy/ray_service_checks.py"]
    summary = run("unshare", "--net", "--mount", "sh", "-c", network, "sh", *strace, *checks).splitlines()[-1]
    if "skipped" in summary:
        lacking("helm, PostgreSQL and SeaweedFS")

    found = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace.read_text())
    addresses = {ipaddress.ip_address(each) for each in found}
    beyond = {str(each) for each in addresses if not (each.is_loopback or each.is_unspecified)}
    assert beyond - {ROUTE_LOOKUP} == {POD_ADDRESS}
