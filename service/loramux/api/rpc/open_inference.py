"""The Open Inference Protocol (KServe v2) over gRPC."""

from typing import Any

from google.protobuf.message import Message

from loramux.api import tensors
from loramux.api.rpc.calls import Call, Service
from loramux.errors import InvalidInput, TooLarge
from loramux.oip import open_inference_pb2

_MAX_PARAMETERS = 64

SERVICE = Service(open_inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"], "infer")


@SERVICE.rpc("ServerLive", needs_key=False)
async def server_live(call: Call, _: Any) -> Message:
    return call.response(live=True)


@SERVICE.rpc("ServerReady", needs_key=False)
async def server_ready(call: Call, _: Any) -> Message:
    return call.response(ready=(await call.gateway.readiness()).ready)


@SERVICE.rpc("ServerMetadata", needs_key=False)
async def server_metadata(call: Call, _: Any) -> Message:
    return call.response(**tensors.SERVER_METADATA)


@SERVICE.rpc("ModelReady")
async def model_ready(call: Call, request: open_inference_pb2.ModelReadyRequest) -> Message:
    model = tensors.model_name(request.name, request.version)
    return call.response(ready=await call.gateway.models.can_answer(call.caller, model))


@SERVICE.rpc("ModelMetadata")
async def model_metadata(call: Call, request: open_inference_pb2.ModelMetadataRequest) -> Message:
    model = tensors.model_name(request.name, request.version)
    return call.response(**await tensors.model_metadata(call.gateway, call.caller, model))


@SERVICE.rpc("ModelInfer", task="")
async def model_infer(call: Call, request: open_inference_pb2.ModelInferRequest) -> Message:
    call.model = tensors.model_name(request.model_name, request.model_version)
    if len(request.inputs) > 2 or max(len(request.parameters), len(request.outputs)) > _MAX_PARAMETERS:
        raise TooLarge(f"A request has at most 2 inputs, and {_MAX_PARAMETERS} parameters or outputs.")
    parameters = {name: _value(each) for name, each in request.parameters.items()}
    names = [each.name for each in request.outputs]
    call.task = task = await tensors.choose_task(call.gateway, call.caller, call.model, parameters)
    own = tensors.task_request(task, _inputs(request, call.gateway.limits.max_inputs), parameters, names)
    answer = await call.gateway.inference.infer(call.caller, call.submit(own.work()))
    outputs = tensors.output_tensors(task, own, answer, names)
    return call.response(
        **tensors.answered_by(answer),
        id=request.id or call.request_id,
        outputs=[{"name": each.name, "datatype": each.datatype, "shape": each.shape} for each in outputs],
        raw_output_contents=[each.raw() for each in outputs],
    )


def _value(parameter: open_inference_pb2.InferParameter) -> Any:
    kind = parameter.WhichOneof("parameter_choice")
    return getattr(parameter, kind) if kind else None


def _inputs(request: open_inference_pb2.ModelInferRequest, limit: int) -> list[tensors.Tensor]:
    raw, inputs = request.raw_input_contents, []
    if raw and (len(raw) != len(request.inputs) or any(each.HasField("contents") for each in request.inputs)):
        raise InvalidInput(
            "`raw_input_contents` must have one item for each input, and no input has `contents`."
        )
    for index, each in enumerate(request.inputs):
        tensors.check_input(each.name, each.datatype)
        if raw:
            texts = tensors.split_texts(each.name, raw[index], limit)
        else:
            texts = tensors.decoded(each.name, each.contents.bytes_contents[: limit + 1])
            if len(texts) > limit:
                raise TooLarge(f"`{each.name}` has more than {limit} texts, which is the limit.")
        inputs.append(tensors.Tensor(each.name, each.datatype, each.shape[:3], texts))
    return inputs
