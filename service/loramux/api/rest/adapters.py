"""/v1/adapters: uploads and releases."""

import re
from typing import Annotated

from pydantic import BaseModel, Field

from loramux.api import resources
from loramux.api.json_text import parse_json
from loramux.api.rest.endpoints import Endpoints
from loramux.api.rest.exchange import Exchange, Query
from loramux.api.rest.multipart import receive_form
from loramux.api.rest.paging import PageQuery
from loramux.api.validation import Int32, Items, StrictModel, numbered
from loramux.errors import InvalidInput
from loramux.gateway.names import quoted
from loramux.store.records import Adapter

ENDPOINTS = Endpoints("manage")
_IF_MATCH = {"If-Match": "The adapter's ETag as last seen. Gives 412 if it has changed since."}


class UploadQuery(Query):
    base: str
    activate: bool | None = None
    """Whether the version takes all traffic. By default it does, unless traffic is split."""
    allow_other_base: bool = False
    """Accepts an adapter that names another checkpoint as its base."""


class UploadForm(BaseModel):
    files: list[Annotated[str, Field(json_schema_extra={"format": "binary"})]] = Field(
        description="A PEFT folder's files, or one zip or tar."
    )
    task: str = Field("", description="Settles which task a head is for, when the files do not say.")
    labels: str = Field("", description="A JSON list of the head's label names.")


class _Labels(StrictModel):
    labels: Items[str] | None


class TrafficRule(StrictModel):
    weights: Annotated[dict[str, Int32], Field(fail_fast=True, examples=[{"1": 100}])]
    """Whole percentages by version, which sum to 100."""


@ENDPOINTS.route("GET", "/v1/adapters", query=PageQuery, responses={200: resources.Page[resources.Adapter]})
async def list_adapters(exchange: Exchange) -> None:
    """List the caller's adapters."""
    query = exchange.query(PageQuery)
    page = await exchange.gateway.adapters.list(exchange.caller, query.page_size, query.page_token)
    await exchange.reply(resources.Page[resources.Adapter].show(page))


@ENDPOINTS.route("GET", "/v1/adapters/{name}", responses={200: resources.Adapter})
async def get_adapter(exchange: Exchange) -> None:
    """Describe an adapter."""
    await _reply_adapter(
        exchange, await exchange.gateway.adapters.get(exchange.caller, exchange.path["name"])
    )


@ENDPOINTS.route(
    "POST",
    "/v1/adapters/{name}/versions",
    query=UploadQuery,
    form=UploadForm,
    responses={201: resources.Version, 200: resources.Version},
)
async def upload_version(exchange: Exchange) -> None:
    """Upload a version. The same content again gives 200 and the existing version."""
    query = exchange.query(UploadQuery)
    async with exchange.gateway.adapters.upload(
        exchange.caller, exchange.path["name"], query.base, query.activate, query.allow_other_base
    ) as upload:
        fields = await receive_form(exchange, upload.folder)
        task = fields.get("task", b"").decode(errors="replace") or None
        labels = parse_json(fields.get("labels") or b"null", "`labels`")
        uploaded = await upload.commit(task, _Labels.parse({"labels": labels}).labels)
    await exchange.reply(resources.Version.show(uploaded.version), 201 if uploaded.created else 200)


@ENDPOINTS.route("GET", "/v1/adapters/{name}/versions/{version}/archive", responses={200: bytes})
async def download_version(exchange: Exchange) -> None:
    """Download a version as a zip that PEFT loads."""
    archive = exchange.gateway.adapters.archive(exchange.caller, exchange.path["name"], _version(exchange))
    async with exchange.while_connected(), archive as (version, chunks):
        headers = {
            "content-type": "application/zip",
            "content-length": str(version.size_bytes),
            "content-disposition": f'attachment; filename="{version.name}-{version.version}.zip"',
        }
        await exchange.start(200, headers)
        async for chunk in chunks:
            await exchange.write(chunk)
    await exchange.end()


@ENDPOINTS.route(
    "PUT",
    "/v1/adapters/{name}/traffic",
    body=TrafficRule,
    headers=_IF_MATCH,
    responses={200: resources.Adapter},
)
async def set_traffic(exchange: Exchange) -> None:
    """Share an adapter's requests among its versions."""
    weights = numbered("weights", (await exchange.json(TrafficRule)).weights)
    adapter = await exchange.gateway.adapters.set_traffic(
        exchange.caller, exchange.path["name"], weights, _if_match(exchange)
    )
    await _reply_adapter(exchange, adapter)


@ENDPOINTS.route(
    "POST", "/v1/adapters/{name}/rollback", headers=_IF_MATCH, responses={200: resources.Adapter}
)
async def rollback(exchange: Exchange) -> None:
    """Restore the traffic rule before the current one."""
    await exchange.json(StrictModel)  # refuses a field such as `version`, which would otherwise be ignored
    adapters = exchange.gateway.adapters
    await _reply_adapter(
        exchange, await adapters.rollback(exchange.caller, exchange.path["name"], _if_match(exchange))
    )


@ENDPOINTS.route("DELETE", "/v1/adapters/{name}", headers=_IF_MATCH, responses={204: None})
async def delete_adapter(exchange: Exchange) -> None:
    """Delete an adapter with all its versions."""
    await exchange.gateway.adapters.delete(exchange.caller, exchange.path["name"], _if_match(exchange))
    await exchange.reply_empty()


@ENDPOINTS.route("DELETE", "/v1/adapters/{name}/versions/{version}", headers=_IF_MATCH, responses={204: None})
async def delete_version(exchange: Exchange) -> None:
    """Delete a version that has no traffic."""
    await exchange.gateway.adapters.delete_version(
        exchange.caller, exchange.path["name"], _version(exchange), _if_match(exchange)
    )
    await exchange.reply_empty()


@ENDPOINTS.route(
    "GET", "/v1/adapters/{name}/history", query=PageQuery, responses={200: resources.Page[resources.Change]}
)
async def list_adapter_history(exchange: Exchange) -> None:
    """List who changed an adapter, newest first."""
    query = exchange.query(PageQuery)
    page = await exchange.gateway.adapters.history(
        exchange.caller, exchange.path["name"], query.page_size, query.page_token
    )
    await exchange.reply(resources.Page[resources.Change].show(page))


async def _reply_adapter(exchange: Exchange, adapter: Adapter) -> None:
    await exchange.reply(resources.Adapter.show(adapter), headers={"etag": f'"{adapter.revision}"'})


def _version(exchange: Exchange) -> int:
    text = exchange.path["version"]
    if not re.fullmatch("[0-9]{1,9}", text):
        raise InvalidInput(f"A version is a number, and {quoted(text)} is not.")
    return int(text)


def _if_match(exchange: Exchange) -> int | None:
    header = exchange.header(b"if-match")
    if header is None or header == "*":
        return None
    # A proxy that compresses responses marks their ETags as weak.
    if match := re.fullmatch(r'(?:W/)?("?)([0-9]{1,18})\1', header):
        return int(match[2])
    return -1  # no adapter's revision, so the precondition fails
