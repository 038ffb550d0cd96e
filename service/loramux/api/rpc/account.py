"""AccountService: who the caller is, and what it has used."""

from google.protobuf.message import Message

from loramux.api import resources
from loramux.api.rpc.calls import Call, Service, moment
from loramux.v1 import account_pb2 as pb

SERVICE = Service(pb.DESCRIPTOR.services_by_name["AccountService"], "any")


@SERVICE.rpc("GetCaller")
async def get_caller(call: Call, _: pb.GetCallerRequest) -> Message:
    return call.response_from_json(resources.Identity.of(call.caller).model_dump())


@SERVICE.rpc("ListUsage")
async def list_usage(call: Call, request: pb.ListUsageRequest) -> Message:
    page = await call.gateway.usage.list(
        call.caller,
        request.group_by,
        moment(request, "start"),
        moment(request, "end"),
        request.tenant or None,
        request.adapter or None,
        request.page_size,
        request.page_token,
    )
    return call.response_from_json(resources.Page[resources.Usage].show(page))
