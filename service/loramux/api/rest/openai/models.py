from typing import Literal

from pydantic import BaseModel

from loramux.api import resources
from loramux.api.rest.routing import ApiRequest, create_router
from loramux.gateway import types

ROUTER = create_router("infer", "openai")


class OpenAIModel(resources.ModelCard):
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[OpenAIModel]


@ROUTER.get("/v1/models")
async def list_models(request: ApiRequest) -> ModelList:
    """List the bases and the caller's adapters."""
    models = await request.gateway.models.list(request.caller)
    return ModelList(object="list", data=[_show(model, request.caller) for model in models])


@ROUTER.get("/v1/models/{model}")
async def get_model(request: ApiRequest, model: str) -> OpenAIModel:
    """Describe a model."""
    return _show(await request.gateway.models.get(request.caller, model), request.caller)


def _show(model: types.ModelDescription, caller: types.Caller) -> OpenAIModel:
    owner = "loramux" if model.kind == "base" else caller.tenant_for("infer").name
    return OpenAIModel.of(model, object="model", created=int(model.created_at.timestamp()), owned_by=owner)
