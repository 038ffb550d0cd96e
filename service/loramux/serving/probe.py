"""A container's health check: exits with 0 if the server in this container is ready."""

import os
import sys
from pathlib import Path

import httpx

from loramux.config import load_config
from loramux.errors import StartupError
from loramux.serving.sockets import address, local_host


def main() -> str | None:
    """Returns what is wrong. It sees the server's variables and LORAMUX_CONFIG, and not its flags."""
    file = os.environ.get("LORAMUX_CONFIG")
    try:
        config = load_config(Path(file) if file else None, {"allow_anonymous": True})
        url = f"{'https' if config.tls else 'http'}://{address(local_host(config.host), config.http_port)}"
        # The certificate is for the server's public name, and no secret is sent.
        response = httpx.get(f"{url}/readyz", timeout=5, verify=False, trust_env=False)
    except (StartupError, httpx.TransportError) as error:
        return f"Not ready: {error}"
    return None if response.is_success else f"Not ready: {response.text}"


if __name__ == "__main__":
    sys.exit(main())
