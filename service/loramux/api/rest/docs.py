"""Interactive API docs: Swagger UI, from the files that `fastapi-offline` ships. They load nothing from elsewhere."""

import base64
import hashlib
import re

from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from loramux.api.rest.routing import create_router

ROUTER = create_router(scope=None)
ASSETS = "/docs/assets"

_PAGE = get_swagger_ui_html(
    title="loramux API",
    openapi_url="openapi.json",
    swagger_js_url=f".{ASSETS}/swagger-ui-bundle.js",
    swagger_css_url=f".{ASSETS}/swagger-ui.css",
    swagger_favicon_url="console/icon.svg",
    swagger_ui_parameters={"validatorUrl": None},
).body
[_SCRIPT] = re.findall(rb"<script>(.*?)</script>", _PAGE, re.DOTALL)
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT).digest()).decode()
_POLICY = (
    f"default-src 'none'; script-src 'self' 'sha256-{_SCRIPT_HASH}'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@ROUTER.get("/docs", include_in_schema=False)
async def get_docs() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY, "referrer-policy": "no-referrer"})
