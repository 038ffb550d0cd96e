"""/v1/me and /v1/usage: who the caller is, and what it has used."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import Field

from loramux.api import resources
from loramux.api.rest.routing import ApiRequest, PageFields, create_router
from loramux.api.validation import Moment

ROUTER = create_router("any")


class UsageQuery(PageFields):
    start: Moment | None = None
    end: Moment | None = None
    group_by: list[str] = Field(default_factory=list)
    """Some of `tenant`, `base`, `adapter`, `version`, `task`, `hour` and `day`, with commas. Default `tenant`."""
    tenant: str | None = None
    adapter: str | None = None


@ROUTER.get("/v1/me")
async def get_caller(request: ApiRequest) -> resources.Identity:
    """Describe the caller's key."""
    return resources.Identity.of(request.caller)


@ROUTER.get("/v1/usage", response_model=resources.Page[resources.Usage], response_model_exclude_unset=True)
async def list_usage(request: ApiRequest, query: Annotated[UsageQuery, Query()]) -> Any:
    """Sum the caller's usage, which needs the `manage` scope, or with the admin key every tenant's."""
    return await request.gateway.usage.list(request.caller, **dict(query))
