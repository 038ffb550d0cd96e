"""The Open Inference Protocol (KServe v2) over HTTP, with the binary tensors that tritonclient sends by default."""

from typing import Annotated, Any

import orjson
from fastapi import Response
from pydantic import Field
from pydantic.json_schema import models_json_schema

from loramux.api import tensors
from loramux.api.json_text import parse_json
from loramux.api.rest.inference import answer_headers, infer
from loramux.api.rest.routing import ApiRequest, create_router
from loramux.api.validation import Items, StrictModel
from loramux.errors import InvalidInput

_JSON_LENGTH = "inference-header-content-length"  # of the JSON that comes before the tensors' bytes

PROBES = create_router(scope=None)
MODELS = create_router("infer")
INFERENCE = create_router("infer", task="")
ROUTERS = [PROBES, MODELS, INFERENCE]


class InputParameters(StrictModel):
    binary_data_size: Annotated[int, Field(ge=0)] | None = None
    content_type: Annotated[str, Field(pattern="^str$")] | None = None  # MLServer's codec for text


class InputTensor(StrictModel):
    name: str
    datatype: str
    shape: Items[int]
    data: Items[str] | Items[Items[str]] | None = None
    parameters: InputParameters | None = None


class OutputParameters(StrictModel):
    binary_data: bool | None = None


class RequestedOutput(StrictModel):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(StrictModel):
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats the path here.
    parameters: dict[str, Any] | None = None
    inputs: Annotated[Items[InputTensor], Field(max_length=2)]
    outputs: Annotated[Items[RequestedOutput], Field(max_length=8)] | None = None


# Its body is not only JSON, so FastAPI does not read it, and does not add its types to the schema.
_REFERENCE = "#/components/schemas/{model}"
SCHEMAS = models_json_schema([(InferRequest, "validation")], ref_template=_REFERENCE)[1]["$defs"]


@PROBES.get("/v2")
async def describe_server() -> dict[str, Any]:
    """Give the server's name, version and protocol extensions."""
    return tensors.SERVER_METADATA


@PROBES.get("/v2/health/live")
async def check_server_live() -> dict[str, bool]:
    """Answer as long as the gateway runs."""
    return {"live": True}


@PROBES.get("/v2/health/ready", responses={503: {"model": dict[str, bool]}})
async def check_server_ready(request: ApiRequest, response: Response) -> dict[str, bool]:
    """Give 200 when /readyz does."""
    ready = (await request.gateway.readiness()).ready
    response.status_code = 200 if ready else 503
    return {"ready": ready}


def _add_model_routes(path: str, subject: str, *names: str) -> None:
    in_path = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]

    @MODELS.get(path, name=f"describe_{subject}", openapi_extra={"parameters": in_path})
    async def describe(request: ApiRequest) -> dict[str, Any]:
        """Give the tensors that it takes and gives."""
        return await tensors.model_metadata(request.gateway, request.caller, _model_of(request))

    @MODELS.get(f"{path}/ready", name=f"check_{subject}_ready", openapi_extra={"parameters": in_path})
    async def check_ready(request: ApiRequest, response: Response) -> dict[str, Any]:
        """Give 200 if it can answer."""
        ready = await request.gateway.models.can_answer(request.caller, _model_of(request))
        response.status_code = 200 if ready else 503
        return {"name": request.path_params["model"], "ready": ready}

    body = {
        "required": True,
        "content": {"application/json": {"schema": {"$ref": _REFERENCE.format(model="InferRequest")}}},
    }
    extra = {"parameters": in_path, "requestBody": body}
    INFERENCE.post(
        f"{path}/infer", name=f"infer_on_{subject}", response_model=dict[str, Any], openapi_extra=extra
    )(_infer)


async def _infer(request: ApiRequest) -> Response:
    """Run a task on tensors of text."""
    request.model = _model_of(request)
    body, inputs = await _read(request)
    parameters = dict(body.parameters or {})
    all_binary = parameters.pop("binary_data_output", False) is True
    binary = {each.name: each.parameters and each.parameters.binary_data for each in body.outputs or ()}
    names = [each.name for each in body.outputs or ()]
    request.task = task = await tensors.choose_task(
        request.gateway, request.caller, request.model, parameters
    )
    own = tensors.task_request(task, inputs, parameters, names)
    answer = await infer(request, own, "rest")

    outputs, raw = [], []
    for tensor in tensors.output_tensors(task, own, answer, names):
        shown: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if all_binary if binary.get(tensor.name) is None else binary[tensor.name]:
            raw.append(tensor.raw())
            outputs.append(shown | {"parameters": {"binary_data_size": len(raw[-1])}})
        else:
            outputs.append(shown | {"data": tensor.data})
    content = orjson.dumps(tensors.answered_by(answer) | {"id": body.id or request.id, "outputs": outputs})
    headers = answer_headers(request, answer) | ({_JSON_LENGTH: str(len(content))} if raw else {})
    media_type = "application/octet-stream" if raw else "application/json"
    return Response(b"".join([content, *raw]), 200, headers, media_type)


async def _read(request: ApiRequest) -> tuple[InferRequest, list[tensors.Tensor]]:
    content = await request.read_body()
    length = request.headers.get(_JSON_LENGTH, str(len(content)))
    if not (length.isdecimal() and len(length) < 19 and int(length) <= len(content)):
        raise InvalidInput(
            "`Inference-Header-Content-Length` must be the length of the JSON that starts the body."
        )
    at, inputs = int(length), []
    body = InferRequest.parse(parse_json(content[:at]))
    for each in body.inputs:
        tensors.check_input(each.name, each.datatype)
        size = each.parameters.binary_data_size if each.parameters else None
        if (size is None) == (each.data is None):
            raise InvalidInput(f"Give `{each.name}` either `data` or `binary_data_size`.")
        if size is None:
            texts = [text for row in each.data or () for text in ([row] if isinstance(row, str) else row)]
        else:
            texts = tensors.split_texts(each.name, content[at : at + size], request.gateway.limits.max_inputs)
            at += size
        inputs.append(tensors.Tensor(each.name, each.datatype, each.shape, texts))
    if at != len(content):
        raise InvalidInput("The inputs' `binary_data_size` do not add up to the bytes after the JSON.")
    return body, inputs


def _model_of(request: ApiRequest) -> str:
    return tensors.model_name(request.path_params["model"], request.path_params.get("version", ""))


_add_model_routes("/v2/models/{model}", "model", "model")
_add_model_routes("/v2/models/{model}/versions/{version}", "version", "model", "version")
