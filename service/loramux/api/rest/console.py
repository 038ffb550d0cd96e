"""The browser console's files. They hold nothing of any tenant's, so they need no key."""

import hashlib
from pathlib import Path

from loramux.api.rest.endpoints import Endpoint, Handler
from loramux.api.rest.exchange import Exchange
from loramux.uploads import ADAPTER_FILE_NAMES

FOLDER = Path(__file__).parents[2] / "console"

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}
# The page holds a key and shows text that others wrote. Trusted types make the browser refuse any string
# that is assigned as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def console_endpoints() -> list[Endpoint]:
    """One route for each file, so that a caller's path never reaches the file system."""
    handlers: dict[str, Handler] = {"/console/server.json": _describe_server}
    for path in sorted(FOLDER.rglob("*")):
        if path.suffix in _MEDIA_TYPES:
            name = path.relative_to(FOLDER).as_posix()
            handlers["/" if name == "index.html" else f"/console/{name}"] = _file_handler(path)
    return [
        Endpoint("GET", route, handler, name="console", summary="The console", scope=None)
        for route, handler in handlers.items()
    ]


def _file_handler(path: Path) -> Handler:
    content = path.read_bytes()
    etag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    # `no-cache` has the browser ask each time, so that an upgrade never mixes old and new modules.
    headers = {
        "etag": etag,
        "cache-control": "no-cache",
        "content-security-policy": _POLICY,
        "referrer-policy": "no-referrer",
    }
    about_content = {"content-type": _MEDIA_TYPES[path.suffix], "content-length": str(len(content))}

    async def send_file(exchange: Exchange) -> None:
        if etag in (exchange.header(b"if-none-match") or ""):
            await exchange.start(304, headers)
            await exchange.end()
        else:
            await exchange.start(200, headers | about_content)
            await exchange.end(content)

    return send_file


async def _describe_server(exchange: Exchange) -> None:
    """What the page cannot learn from its own address: where gRPC is, and which files an upload needs."""
    config = exchange.gateway.config
    await exchange.reply(
        {
            "grpc_port": config.grpc_port,
            "grpc_tls": config.tls is not None,
            "adapter_file_names": ADAPTER_FILE_NAMES,
        }
    )
