"""/v1/tenants: tenants, their limits and their keys."""

from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field

from loramux.api import resources
from loramux.api.rest.routing import ApiRequest, PageQuery, create_router
from loramux.api.validation import Int32, Items, Moment, StrictModel
from loramux.gateway.types import Page
from loramux.store.records import Change, Key, Limits

ROUTER = create_router("admin")


class LimitChanges(StrictModel):
    """Null is the server's default."""

    weight: float | None = None
    """The tenant's share when tenants compete."""
    requests_per_second: float | None = None
    tokens_per_minute: Annotated[int, Field(ge=0, le=2**53)] | None = None
    """Prompt and generated tokens together."""
    max_concurrent_requests: Int32 | None = None
    """Running plus waiting."""
    max_adapters: Int32 | None = None
    max_storage_bytes: Annotated[int, Field(ge=0, le=2**53)] | None = None


class TenantUpdate(StrictModel):
    limits: LimitChanges | None = None

    def named_limits(self) -> dict[str, float | None]:
        return self.limits.model_dump(exclude_unset=True) if self.limits else {}


class NewTenant(TenantUpdate):
    name: str


class NewKey(StrictModel):
    scopes: Items[Literal["infer", "manage"]] | None = None
    """Default both."""
    name: str | None = None
    """Shown in the history beside the key's id."""
    expires_at: Moment | None = None


class CreatedTenant(resources.Tenant):
    key_id: str
    key: str
    """A key with both scopes, shown only here."""


class CreatedKey(resources.Key):
    key: str
    """The secret, shown only here."""


@ROUTER.post("/v1/tenants", status_code=201)
async def create_tenant(request: ApiRequest, response: Response, body: NewTenant) -> CreatedTenant:
    """Make a tenant and its first key."""
    limits = Limits(**body.limits.model_dump()) if body.limits else None
    tenant, issued = await request.gateway.tenants.create(request.caller, body.name, limits)
    response.headers["cache-control"] = "no-store"
    return CreatedTenant.of(
        tenant, request.gateway.tenants.holdings(tenant), key_id=issued.key.id, key=issued.secret
    )


@ROUTER.get("/v1/tenants", response_model=resources.Page[resources.Tenant])
async def list_tenants(request: ApiRequest, query: PageQuery) -> Page[resources.Tenant]:
    """List tenants."""
    tenants = request.gateway.tenants
    page = await tenants.list(request.caller, query.page_size, query.page_token)
    return Page(
        [resources.Tenant.of(each, tenants.holdings(each)) for each in page.items], page.next_page_token
    )


@ROUTER.get("/v1/tenants/{name}")
async def get_tenant(request: ApiRequest, name: str) -> resources.Tenant:
    """Describe a tenant."""
    tenant = await request.gateway.tenants.get(request.caller, name)
    return resources.Tenant.of(tenant, request.gateway.tenants.holdings(tenant))


@ROUTER.patch("/v1/tenants/{name}")
async def update_tenant(request: ApiRequest, name: str, body: TenantUpdate) -> resources.Tenant:
    """Change only the limits that the body names."""
    tenant = await request.gateway.tenants.update(request.caller, name, body.named_limits())
    return resources.Tenant.of(tenant, request.gateway.tenants.holdings(tenant))


@ROUTER.delete("/v1/tenants/{name}", status_code=204)
async def delete_tenant(request: ApiRequest, name: str) -> None:
    """Delete a tenant with its keys, adapters, weights and history."""
    await request.gateway.tenants.delete(request.caller, name)


@ROUTER.post("/v1/tenants/{name}/keys", status_code=201)
async def create_key(request: ApiRequest, response: Response, name: str, body: NewKey) -> CreatedKey:
    """Make a key for a tenant."""
    issued = await request.gateway.tenants.create_key(
        request.caller, name, body.scopes, body.name, body.expires_at
    )
    response.headers["cache-control"] = "no-store"
    return CreatedKey(**resources.Key.show(issued.key), key=issued.secret)


@ROUTER.get("/v1/tenants/{name}/keys", response_model=resources.Page[resources.Key])
async def list_keys(request: ApiRequest, name: str, query: PageQuery) -> Page[Key]:
    """List a tenant's keys, without their secrets."""
    return await request.gateway.tenants.list_keys(request.caller, name, query.page_size, query.page_token)


@ROUTER.delete("/v1/tenants/{name}/keys/{key_id}", status_code=204)
async def delete_key(request: ApiRequest, name: str, key_id: str) -> None:
    """Revoke a key."""
    await request.gateway.tenants.delete_key(request.caller, name, key_id)


@ROUTER.get("/v1/tenants/{name}/history", response_model=resources.Page[resources.Change])
async def list_tenant_history(request: ApiRequest, name: str, query: PageQuery) -> Page[Change]:
    """List who changed a tenant's limits, keys and adapters, newest first."""
    return await request.gateway.tenants.history(request.caller, name, query.page_size, query.page_token)
