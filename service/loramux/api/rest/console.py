"""The browser console's files. They hold nothing of any tenant's, so they need no key."""

import hashlib
from pathlib import Path
from typing import Any

from fastapi import Response

from loramux.api.rest.routing import ApiRequest, create_router
from loramux.uploads import ADAPTER_FILE_NAMES

ROUTER = create_router(scope=None)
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


@ROUTER.get("/console/server.json", include_in_schema=False)
async def describe_server(request: ApiRequest) -> dict[str, Any]:
    """What the page cannot learn from its own address: where gRPC is, and which files an upload needs."""
    config = request.gateway.config
    return {
        "grpc_port": config.grpc_port,
        "grpc_tls": config.tls is not None,
        "adapter_file_names": ADAPTER_FILE_NAMES,
    }


def _add_file(path: Path) -> None:
    """One route for each file, so that a caller's path never reaches the file system."""
    name = path.relative_to(FOLDER).as_posix()
    content = path.read_bytes()
    etag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    # `no-cache` has the browser ask each time, so that an upgrade never mixes old and new modules.
    headers = {
        "etag": etag,
        "cache-control": "no-cache",
        "content-security-policy": _POLICY,
        "referrer-policy": "no-referrer",
    }

    @ROUTER.get("/" if name == "index.html" else f"/console/{name}", include_in_schema=False)
    async def send_file(request: ApiRequest) -> Response:
        if etag in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(content, 200, headers, _MEDIA_TYPES[path.suffix])


for _path in sorted(FOLDER.rglob("*")):
    if _path.suffix in _MEDIA_TYPES:
        _add_file(_path)
