"""/v1/adapters: uploads and releases."""

import re
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Depends, Header, Path, Query, Response
from pydantic import BaseModel, Field

from loramux.api import resources
from loramux.api.gates import GateRule
from loramux.api.json_text import parse_json
from loramux.api.rest.multipart import receive_form
from loramux.api.rest.routing import ApiRequest, GeneratorResponse, PageQuery, QueryFields, create_router
from loramux.api.validation import Int32, Items, StrictModel, numbered
from loramux.gateway.types import Page
from loramux.store.gates import GateContent
from loramux.store.records import Adapter, Change, Guard, Shadow

ROUTER = create_router("manage")
_IF_MATCH = Header(description="The adapter's ETag as last seen. Gives 412 if it has changed since.")


async def _expected_revision(if_match: Annotated[str, _IF_MATCH] = "*") -> int | None:
    if if_match == "*":
        return None
    # A proxy that compresses responses marks their ETags as weak.
    match = re.fullmatch(r'(?:W/)?("?)([0-9]{1,18})\1', if_match)
    return int(match[2]) if match else -1  # No adapter has revision -1, so the precondition fails.


IfMatch = Annotated[int | None, Depends(_expected_revision)]
VersionNumber = Annotated[int, Path(ge=0, lt=10**9)]


class ReleaseQuery(QueryFields):
    activate: bool | None = None
    """Whether the version takes all traffic. By default it does, unless a notice says why not."""


class UploadQuery(ReleaseQuery):
    base: str
    allow_other_base: bool = False
    """Accepts an adapter that names another checkpoint as its base."""


class UploadForm(BaseModel):
    files: list[Annotated[str, Field(json_schema_extra={"format": "binary"})]] = Field(
        description="A PEFT or AdapterHub folder's files, or one zip or tar."
    )
    task: str = Field("", description="Settles which task a head is for, when the files do not say.")
    labels: str = Field("", description="A JSON list of the head's label names.")


class _Labels(StrictModel):
    labels: Items[str] | None


class Blend(StrictModel):
    sources: Annotated[dict[str, float], Field(fail_fast=True, examples=[{"tone@2": 0.7, "legal": 0.3}])]
    """Weights by LoRA version. A name alone is the version that has all its traffic."""


class ShadowRule(StrictModel):
    version: Int32
    percent: float = 100
    """Of the name's answered requests, how many are also run on this version."""


class GuardRule(StrictModel):
    max_error_rate: float | None = None
    max_latency_ratio: float | None = None
    """Of the canary's median to the other versions'."""
    version: Int32 | None = None
    """The canary. By default the newest version with traffic."""


class TrafficQuery(QueryFields):
    force: bool = False
    """Gives traffic to a version that has not passed its gate, or that serves less than the others."""


class TrafficRule(StrictModel):
    """A shadow or a guard that is left out ends."""

    weights: Annotated[dict[str, Int32], Field(fail_fast=True, examples=[{"1": 100}])] | None = None
    """Whole percentages by version, which sum to 100. With a shadow or a guard, they may be left as they are."""
    shadow: ShadowRule | None = None
    guard: GuardRule | None = None
    force: bool | None = None
    """As in the query."""


class NoFields(StrictModel):
    """It refuses a field such as `version`, which would otherwise be ignored."""


@ROUTER.get("/v1/adapters", response_model=resources.Page[resources.Adapter])
async def list_adapters(request: ApiRequest, query: PageQuery) -> Page[Adapter]:
    """List the caller's adapters."""
    return await request.gateway.adapters.list(request.caller, query.page_size, query.page_token)


@ROUTER.get("/v1/adapters/{name}", response_model=resources.Adapter)
async def get_adapter(request: ApiRequest, response: Response, name: str) -> Adapter:
    """Describe an adapter."""
    return _with_etag(response, await request.gateway.adapters.get(request.caller, name))


# FastAPI is not asked to read the form, since it would keep a second copy of each file.
_FORM = {"required": True, "content": {"multipart/form-data": {"schema": UploadForm.model_json_schema()}}}


@ROUTER.post(
    "/v1/adapters/{name}/versions",
    status_code=201,
    responses={200: {"model": resources.UploadedVersion}},
    openapi_extra={"requestBody": _FORM},
)
async def upload_version(
    request: ApiRequest,
    response: Response,
    name: str,
    query: Annotated[UploadQuery, Query()],
    if_match: IfMatch,
) -> resources.UploadedVersion:
    """Upload a version. The same content again gives 200 and the existing version."""
    async with request.gateway.adapters.upload(
        request.caller, name, query.base, query.activate, query.allow_other_base, if_match
    ) as upload:
        fields = await receive_form(request, upload.folder)
        task = fields.get("task", b"").decode(errors="replace") or None
        labels = parse_json(fields.get("labels") or b"null", "`labels`")
        uploaded = await upload.commit(task, _Labels.parse({"labels": labels}).labels)
    response.status_code = 201 if uploaded.created else 200
    return resources.UploadedVersion.of(uploaded)


@ROUTER.post(
    "/v1/adapters/{name}/blends",
    status_code=201,
    responses={200: {"model": resources.UploadedVersion}},
)
async def blend_version(
    request: ApiRequest,
    response: Response,
    name: str,
    body: Blend,
    query: Annotated[ReleaseQuery, Query()],
    if_match: IfMatch,
) -> resources.UploadedVersion:
    """Add a version that is a weighted sum of others. The same content again gives 200 and the existing version."""
    blended = await request.gateway.adapters.blend(
        request.caller, name, body.sources, query.activate, if_match
    )
    response.status_code = 201 if blended.created else 200
    return resources.UploadedVersion.of(blended)


@ROUTER.get(
    "/v1/adapters/{name}/versions/{version}/archive",
    response_class=Response,
    responses={200: {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}}},
)
async def download_version(request: ApiRequest, name: str, version: VersionNumber) -> Response:
    """Download a version as a zip, in the format that it was uploaded in."""
    headers = {"content-type": "application/zip"}

    async def chunks() -> AsyncGenerator[bytes, None]:
        async with request.gateway.adapters.archive(request.caller, name, version) as (found, archive):
            headers["content-length"] = str(found.size_bytes)
            headers["content-disposition"] = f'attachment; filename="{found.name}-{found.version}.zip"'
            yield b""
            async for chunk in archive:
                yield chunk

    await anext(generator := chunks())  # raises while an error can still have its HTTP status
    return GeneratorResponse(generator, headers)


@ROUTER.put("/v1/adapters/{name}/traffic", response_model=resources.Adapter)
async def set_traffic(
    request: ApiRequest,
    response: Response,
    name: str,
    body: TrafficRule,
    query: Annotated[TrafficQuery, Query()],
    if_match: IfMatch,
) -> Adapter:
    """Share an adapter's requests among its versions."""
    adapter = await request.gateway.adapters.set_traffic(
        request.caller,
        name,
        None if body.weights is None else numbered("weights", body.weights),
        if_match,
        Shadow(**dict(body.shadow)) if body.shadow else None,
        Guard(**dict(body.guard)) if body.guard else None,
        body.force or query.force,
    )
    return _with_etag(response, adapter)


@ROUTER.get("/v1/adapters/{name}/versions/{version}/stats")
async def get_version_stats(request: ApiRequest, name: str, version: VersionNumber) -> resources.VersionStats:
    """Count a version's requests, errors, latency and agreement since its upload."""
    return resources.VersionStats.of(await request.gateway.adapters.stats(request.caller, name, version))


@ROUTER.put("/v1/adapters/{name}/gate", response_model=resources.Gate)
async def set_gate(request: ApiRequest, name: str, body: GateRule, if_match: IfMatch) -> GateContent:
    """Have new versions scored on these examples before they get traffic."""
    return await request.gateway.adapters.set_gate(request.caller, name, body.content(), if_match)


@ROUTER.get("/v1/adapters/{name}/gate", response_model=resources.Gate)
async def get_gate(request: ApiRequest, name: str) -> GateContent:
    """Give an adapter's gate, with its examples."""
    return await request.gateway.adapters.get_gate(request.caller, name)


@ROUTER.delete("/v1/adapters/{name}/gate", status_code=204)
async def delete_gate(request: ApiRequest, name: str, if_match: IfMatch) -> None:
    """Remove an adapter's gate, and erase its examples."""
    await request.gateway.adapters.delete_gate(request.caller, name, if_match)


@ROUTER.post("/v1/adapters/{name}/rollback", response_model=resources.Adapter)
async def rollback(
    request: ApiRequest, response: Response, name: str, if_match: IfMatch, body: NoFields | None = None
) -> Adapter:
    """Restore the traffic rule before the current one."""
    return _with_etag(response, await request.gateway.adapters.rollback(request.caller, name, if_match))


@ROUTER.delete("/v1/adapters/{name}", status_code=204)
async def delete_adapter(request: ApiRequest, name: str, if_match: IfMatch) -> None:
    """Delete an adapter with all its versions."""
    await request.gateway.adapters.delete(request.caller, name, if_match)


@ROUTER.delete("/v1/adapters/{name}/versions/{version}", status_code=204)
async def delete_version(request: ApiRequest, name: str, version: VersionNumber, if_match: IfMatch) -> None:
    """Delete a version that has no traffic."""
    await request.gateway.adapters.delete_version(request.caller, name, version, if_match)


@ROUTER.get("/v1/adapters/{name}/history", response_model=resources.Page[resources.Change])
async def list_adapter_history(request: ApiRequest, name: str, query: PageQuery) -> Page[Change]:
    """List who changed an adapter, newest first."""
    return await request.gateway.adapters.history(request.caller, name, query.page_size, query.page_token)


def _with_etag(response: Response, adapter: Adapter) -> Adapter:
    response.headers["etag"] = f'"{adapter.revision}"'
    return adapter
