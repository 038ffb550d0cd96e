"""InferenceService: the models, and one RPC for each task."""

from typing import Any

from google.protobuf.message import Message

from loramux.api import resources
from loramux.api.rpc.calls import Call, Service
from loramux.api.tasks import TASKS
from loramux.api.tasks.base import Streaming, WireTask
from loramux.gateway.types import Answer, InferenceRequest
from loramux.v1 import inference_pb2

SERVICE = Service(inference_pb2.DESCRIPTOR.services_by_name["InferenceService"], "infer")


@SERVICE.rpc("ListModels")
async def list_models(call: Call, _: inference_pb2.ListModelsRequest) -> Message:
    models = await call.gateway.models.list(call.caller)
    return call.response(models=[resources.ModelCard.of(model).model_dump() for model in models])


@SERVICE.rpc("GetModel")
async def get_model(call: Call, request: inference_pb2.GetModelRequest) -> Message:
    model = await call.gateway.models.get(call.caller, request.model)
    return call.response(model=resources.ModelCard.of(model).model_dump())


def _add_unary(task: WireTask) -> None:
    @SERVICE.rpc(task.rpc, task.name)
    async def run(call: Call, request: Any) -> Message:
        answer = await call.gateway.inference.infer(call.caller, _translate(call, task, request))
        results = task.rpc_results(request, answer.results)
        return call.response(model=answer.model, results=results, usage=_usage(answer))


def _add_streaming(task: WireTask, streaming: Streaming) -> None:
    @SERVICE.rpc(streaming.rpc, task.name)
    async def run(call: Call, request: Any) -> None:
        async with call.gateway.inference.stream(call.caller, _translate(call, task, request)) as stream:
            async for deltas in stream:
                await call.write(model=stream.model, results=streaming.rpc_results(request, deltas))
            await call.write(model=stream.model, usage=_usage(stream.answer))


def _translate(call: Call, task: WireTask, request: Any) -> InferenceRequest:
    call.model = request.model
    return call.submit(task.rpc_work(request))


def _usage(answer: Answer) -> dict[str, int]:
    return {"prompt_tokens": answer.prompt_tokens, "generated_tokens": answer.generated_tokens}


for _task in TASKS.values():
    _add_unary(_task)
    if _task.streaming:
        _add_streaming(_task, _task.streaming)
