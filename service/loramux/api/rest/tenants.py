"""/v1/tenants: tenants, their limits and their keys."""

from typing import Annotated, Literal

from pydantic import Field

from loramux.api import resources
from loramux.api.rest.endpoints import Endpoints
from loramux.api.rest.exchange import Exchange
from loramux.api.rest.paging import PageQuery
from loramux.api.validation import Int32, Items, StrictModel
from loramux.store.records import Limits

ENDPOINTS = Endpoints("admin")


class LimitChanges(StrictModel):
    """Null is the server's default."""

    weight: float | None = None
    """The tenant's share when tenants compete."""
    requests_per_second: float | None = None
    """For each gateway replica."""
    max_concurrent_requests: Int32 | None = None
    """Running plus waiting, for each gateway replica."""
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


class CreatedTenant(resources.Tenant):
    key_id: str
    key: str
    """A key with both scopes, shown only here."""


class CreatedKey(resources.Key):
    key: str
    """The secret, shown only here."""


_SECRET = {"cache-control": "no-store"}


@ENDPOINTS.route("POST", "/v1/tenants", body=NewTenant, responses={201: CreatedTenant})
async def create_tenant(exchange: Exchange) -> None:
    """Make a tenant and its first key."""
    body = await exchange.json(NewTenant)
    limits = Limits(**body.limits.model_dump()) if body.limits else None
    tenant, issued = await exchange.gateway.tenants.create(exchange.caller, body.name, limits)
    created = resources.Tenant.show(tenant) | {"key_id": issued.key.id, "key": issued.secret}
    await exchange.reply(created, 201, _SECRET)


@ENDPOINTS.route("GET", "/v1/tenants", query=PageQuery, responses={200: resources.Page[resources.Tenant]})
async def list_tenants(exchange: Exchange) -> None:
    """List tenants."""
    query = exchange.query(PageQuery)
    page = await exchange.gateway.tenants.list(exchange.caller, query.page_size, query.page_token)
    await exchange.reply(resources.Page[resources.Tenant].show(page))


@ENDPOINTS.route("GET", "/v1/tenants/{name}", responses={200: resources.Tenant})
async def get_tenant(exchange: Exchange) -> None:
    """Describe a tenant."""
    tenant = await exchange.gateway.tenants.get(exchange.caller, exchange.path["name"])
    await exchange.reply(resources.Tenant.show(tenant))


@ENDPOINTS.route("PATCH", "/v1/tenants/{name}", body=TenantUpdate, responses={200: resources.Tenant})
async def update_tenant(exchange: Exchange) -> None:
    """Change only the limits that the body names."""
    limits = (await exchange.json(TenantUpdate)).named_limits()
    tenant = await exchange.gateway.tenants.update(exchange.caller, exchange.path["name"], limits)
    await exchange.reply(resources.Tenant.show(tenant))


@ENDPOINTS.route("DELETE", "/v1/tenants/{name}", responses={204: None})
async def delete_tenant(exchange: Exchange) -> None:
    """Delete a tenant with its keys, adapters, weights and history."""
    await exchange.gateway.tenants.delete(exchange.caller, exchange.path["name"])
    await exchange.reply_empty()


@ENDPOINTS.route("POST", "/v1/tenants/{name}/keys", body=NewKey, responses={201: CreatedKey})
async def create_key(exchange: Exchange) -> None:
    """Make a key for a tenant."""
    body = await exchange.json(NewKey)
    issued = await exchange.gateway.tenants.create_key(exchange.caller, exchange.path["name"], body.scopes)
    await exchange.reply(resources.Key.show(issued.key) | {"key": issued.secret}, 201, _SECRET)


@ENDPOINTS.route(
    "GET", "/v1/tenants/{name}/keys", query=PageQuery, responses={200: resources.Page[resources.Key]}
)
async def list_keys(exchange: Exchange) -> None:
    """List a tenant's keys, without their secrets."""
    query = exchange.query(PageQuery)
    page = await exchange.gateway.tenants.list_keys(
        exchange.caller, exchange.path["name"], query.page_size, query.page_token
    )
    await exchange.reply(resources.Page[resources.Key].show(page))


@ENDPOINTS.route("DELETE", "/v1/tenants/{name}/keys/{key_id}", responses={204: None})
async def delete_key(exchange: Exchange) -> None:
    """Revoke a key."""
    await exchange.gateway.tenants.delete_key(exchange.caller, exchange.path["name"], exchange.path["key_id"])
    await exchange.reply_empty()


@ENDPOINTS.route(
    "GET", "/v1/tenants/{name}/history", query=PageQuery, responses={200: resources.Page[resources.Change]}
)
async def list_tenant_history(exchange: Exchange) -> None:
    """List who changed a tenant's limits, keys and adapters, newest first."""
    query = exchange.query(PageQuery)
    page = await exchange.gateway.tenants.history(
        exchange.caller, exchange.path["name"], query.page_size, query.page_token
    )
    await exchange.reply(resources.Page[resources.Change].show(page))
