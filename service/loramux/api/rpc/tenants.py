"""TenantService: tenants, their limits and their keys."""

from typing import Any

from google.protobuf.message import Message

from loramux.api import resources
from loramux.api.rpc.calls import Call, Service, moment
from loramux.errors import InvalidInput
from loramux.store.records import Limits, Tenant
from loramux.v1 import tenants_pb2 as pb

SERVICE = Service(pb.DESCRIPTOR.services_by_name["TenantService"], "admin")


@SERVICE.rpc("CreateTenant")
async def create_tenant(call: Call, request: pb.CreateTenantRequest) -> Message:
    limits = Limits(**_set_limits(request.limits))
    tenant, issued = await call.gateway.tenants.create(call.caller, request.name, limits)
    return call.response_from_json(
        {"tenant": _shown(call, tenant), "key_id": issued.key.id, "key": issued.secret}
    )


@SERVICE.rpc("ListTenants")
async def list_tenants(call: Call, request: pb.ListTenantsRequest) -> Message:
    page = await call.gateway.tenants.list(call.caller, request.page_size, request.page_token)
    items = [_shown(call, tenant) for tenant in page.items]
    return call.response_from_json({"items": items, "next_page_token": page.next_page_token})


@SERVICE.rpc("GetTenant")
async def get_tenant(call: Call, request: pb.GetTenantRequest) -> Message:
    tenant = await call.gateway.tenants.get(call.caller, request.name)
    return call.response_from_json({"tenant": _shown(call, tenant)})


@SERVICE.rpc("UpdateTenant")
async def update_tenant(call: Call, request: pb.UpdateTenantRequest) -> Message:
    limits = _set_limits(request.limits)
    if both := limits.keys() & set(request.reset_limits):
        raise InvalidInput(f"`{min(both)}` is in both `limits` and `reset_limits`.")
    tenant = await call.gateway.tenants.update(
        call.caller, request.name, limits | dict.fromkeys(request.reset_limits)
    )
    return call.response_from_json({"tenant": _shown(call, tenant)})


@SERVICE.rpc("DeleteTenant")
async def delete_tenant(call: Call, request: pb.DeleteTenantRequest) -> Message:
    await call.gateway.tenants.delete(call.caller, request.name)
    return call.response()


@SERVICE.rpc("CreateKey")
async def create_key(call: Call, request: pb.CreateKeyRequest) -> Message:
    issued = await call.gateway.tenants.create_key(
        call.caller,
        request.name,
        list(request.scopes) or None,
        request.key_name or None,
        moment(request, "expires_at"),
    )
    return call.response_from_json(resources.Key.show(issued.key) | {"key": issued.secret})


@SERVICE.rpc("ListKeys")
async def list_keys(call: Call, request: pb.ListKeysRequest) -> Message:
    page = await call.gateway.tenants.list_keys(
        call.caller, request.name, request.page_size, request.page_token
    )
    return call.response_from_json(resources.Page[resources.Key].show(page))


@SERVICE.rpc("DeleteKey")
async def delete_key(call: Call, request: pb.DeleteKeyRequest) -> Message:
    await call.gateway.tenants.delete_key(call.caller, request.name, request.key_id)
    return call.response()


@SERVICE.rpc("ListTenantHistory")
async def list_tenant_history(call: Call, request: pb.ListTenantHistoryRequest) -> Message:
    page = await call.gateway.tenants.history(
        call.caller, request.name, request.page_size, request.page_token
    )
    return call.response_from_json(resources.Page[resources.Change].show(page))


def _shown(call: Call, tenant: Tenant) -> dict[str, Any]:
    return resources.Tenant.of(tenant, call.gateway.tenants.holdings(tenant)).model_dump(mode="json")


def _set_limits(limits: pb.Limits) -> dict[str, Any]:
    return {field.name: value for field, value in limits.ListFields()}
