import shutil
import subprocess

import pytest

REQUEST = (
    "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
)


def make_certificate(folder):
    """The `tls` setting for a server on loopback, signed by itself."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    tls = {"certificate": folder / "certificate.pem", "key": folder / "key.pem"}
    subprocess.run(
        [*REQUEST.split(), "-out", tls["certificate"], "-keyout", tls["key"]], check=True, capture_output=True
    )
    return tls
