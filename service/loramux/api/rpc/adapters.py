"""AdapterService: uploads and releases."""

import asyncio

from google.protobuf import json_format
from google.protobuf.message import Message

from loramux.api import resources
from loramux.api.gates import GateRule
from loramux.api.receiver import FileReceiver
from loramux.api.rpc.calls import Call, Service
from loramux.api.tasks.base import message_fields, optional
from loramux.errors import InvalidInput
from loramux.store.records import Guard, Shadow
from loramux.store.releases import Uploaded
from loramux.v1 import adapters_pb2 as pb

SERVICE = Service(pb.DESCRIPTOR.services_by_name["AdapterService"], "manage")
_CHUNK_BYTES = 1 << 20  # well under the 4 MiB that clients accept by default
_GUARD_FIELDS = ("max_error_rate", "max_latency_ratio", "version")
_UPLOAD_ORDER = "An upload is one `header`, then only `chunk`s."


@SERVICE.rpc("UploadVersion")
async def upload_version(call: Call, first: pb.UploadVersionRequest) -> Message:
    if not first.HasField("header"):
        raise InvalidInput(_UPLOAD_ORDER)
    header = first.header
    async with call.gateway.adapters.upload(
        call.caller,
        header.name,
        header.base,
        optional(header, "activate"),
        header.allow_other_base,
        optional(header, "if_match"),
    ) as upload:
        with FileReceiver(upload.folder, call.gateway.limits.max_adapter_bytes) as receiver:
            await _receive_files(call, receiver)
        await call.confirm_connected()  # half an upload can look like a whole one without its labels
        uploaded = await upload.commit(header.task or None, list(header.labels) or None)
    return _added(call, uploaded)


async def _receive_files(call: Call, receiver: FileReceiver) -> None:
    path = None
    while (request := await call.read()) is not None:
        if not request.HasField("chunk"):
            raise InvalidInput(_UPLOAD_ORDER)
        if request.chunk.path != path:
            path = request.chunk.path
            await asyncio.to_thread(receiver.begin, path)
        await asyncio.to_thread(receiver.write, request.chunk.data)


@SERVICE.rpc("BlendVersion")
async def blend_version(call: Call, request: pb.BlendVersionRequest) -> Message:
    blended = await call.gateway.adapters.blend(
        call.caller,
        request.name,
        dict(request.sources),
        optional(request, "activate"),
        optional(request, "if_match"),
    )
    return _added(call, blended)


def _added(call: Call, uploaded: Uploaded) -> Message:
    version = resources.Version.show(uploaded.version)
    return call.response_from_json(
        {"version": version, "created": uploaded.created, "traffic": uploaded.traffic}
    )


@SERVICE.rpc("DownloadVersion")
async def download_version(call: Call, request: pb.DownloadVersionRequest) -> None:
    async with call.gateway.adapters.archive(call.caller, request.name, request.version) as (_, chunks):
        async for chunk in chunks:
            for start in range(0, len(chunk), _CHUNK_BYTES):
                await call.write(data=chunk[start : start + _CHUNK_BYTES])


@SERVICE.rpc("ListAdapters")
async def list_adapters(call: Call, request: pb.ListAdaptersRequest) -> Message:
    page = await call.gateway.adapters.list(call.caller, request.page_size, request.page_token)
    return call.response_from_json(resources.Page[resources.Adapter].show(page))


@SERVICE.rpc("GetAdapter")
async def get_adapter(call: Call, request: pb.GetAdapterRequest) -> Message:
    adapter = await call.gateway.adapters.get(call.caller, request.name)
    return call.response_from_json({"adapter": resources.Adapter.show(adapter)})


@SERVICE.rpc("SetTraffic")
async def set_traffic(call: Call, request: pb.SetTrafficRequest) -> Message:
    adapter = await call.gateway.adapters.set_traffic(
        call.caller,
        request.name,
        dict(request.weights) or None,
        optional(request, "if_match"),
        Shadow(request.shadow.version, request.shadow.percent) if request.HasField("shadow") else None,
        Guard(**message_fields(request.guard, _GUARD_FIELDS)) if request.HasField("guard") else None,
        request.force,
    )
    return call.response_from_json({"adapter": resources.Adapter.show(adapter)})


@SERVICE.rpc("GetVersionStats")
async def get_version_stats(call: Call, request: pb.GetVersionStatsRequest) -> Message:
    tally = await call.gateway.adapters.stats(call.caller, request.name, request.version)
    return call.response_from_json(resources.VersionStats.of(tally).model_dump())


@SERVICE.rpc("SetGate")
async def set_gate(call: Call, request: pb.SetGateRequest) -> Message:
    try:
        written = json_format.MessageToDict(request.gate, preserving_proto_field_name=True)
    except (ValueError, json_format.Error):
        raise InvalidInput("The gate holds a number that is not finite.") from None
    content = GateRule.parse(written).content()
    gate = await call.gateway.adapters.set_gate(
        call.caller, request.name, content, optional(request, "if_match")
    )
    return call.response_from_json({"gate": resources.Gate.show(gate)})


@SERVICE.rpc("GetGate")
async def get_gate(call: Call, request: pb.GetGateRequest) -> Message:
    gate = await call.gateway.adapters.get_gate(call.caller, request.name)
    return call.response_from_json({"gate": resources.Gate.show(gate)})


@SERVICE.rpc("DeleteGate")
async def delete_gate(call: Call, request: pb.DeleteGateRequest) -> Message:
    await call.gateway.adapters.delete_gate(call.caller, request.name, optional(request, "if_match"))
    return call.response()


@SERVICE.rpc("Rollback")
async def rollback(call: Call, request: pb.RollbackRequest) -> Message:
    adapter = await call.gateway.adapters.rollback(call.caller, request.name, optional(request, "if_match"))
    return call.response_from_json({"adapter": resources.Adapter.show(adapter)})


@SERVICE.rpc("DeleteAdapter")
async def delete_adapter(call: Call, request: pb.DeleteAdapterRequest) -> Message:
    await call.gateway.adapters.delete(call.caller, request.name, optional(request, "if_match"))
    return call.response()


@SERVICE.rpc("DeleteVersion")
async def delete_version(call: Call, request: pb.DeleteVersionRequest) -> Message:
    await call.gateway.adapters.delete_version(
        call.caller, request.name, request.version, optional(request, "if_match")
    )
    return call.response()


@SERVICE.rpc("ListAdapterHistory")
async def list_adapter_history(call: Call, request: pb.ListAdapterHistoryRequest) -> Message:
    page = await call.gateway.adapters.history(
        call.caller, request.name, request.page_size, request.page_token
    )
    return call.response_from_json(resources.Page[resources.Change].show(page))
