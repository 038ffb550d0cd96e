"""The metrics port. With keys on, only a scrape that has a key is told tenants' and adapters' names."""

import asyncio
import contextlib
import os
import secrets
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from loramux.config import Config
from loramux.errors import StartupError
from loramux.gateway.keys import bearer_secret, same_secret
from loramux.gateway.metrics import Metrics

_REFUSAL = "Send the key in `metrics_key_file`, or no key for metrics that name no tenant.\n"


def create_metrics_app(config: Config, metrics: Metrics) -> ASGIApp:
    key_file = config.metrics_key_file or config.data_dir / "metrics.key"
    _make_key_if_absent(key_file)

    def answer(secret: str) -> Response:
        if config.admin_key is None:
            named = True
        elif not secret:
            named = False
        elif any(same_secret(secret, key) for key in (config.admin_key.get_secret_value(), _read(key_file))):
            named = True
        else:
            return PlainTextResponse(_REFUSAL, 401, {"www-authenticate": "Bearer"})
        return Response(metrics.render(named=named), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def scrape(request: Request) -> Response:
        return await asyncio.to_thread(answer, bearer_secret(request.headers.get("authorization")))

    return GZipMiddleware(Starlette(routes=[Route("/metrics", scrape)]), compresslevel=1)


def _make_key_if_absent(file: Path) -> None:
    if _read(file):
        return
    try:
        # Its group may read it, which is how a Prometheus under another user is let in.
        with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o640)) as stream:
            stream.write(f"{secrets.token_hex(32)}\n")
    except OSError as error:
        raise StartupError(f"Cannot read a metrics key from {file}, or make one: {error.strerror}.") from None


def _read(file: Path) -> str:
    """At each scrape, as Prometheus does, so that a new key needs no restart."""
    with contextlib.suppress(OSError):
        return file.read_text("latin-1").strip()
    return ""
