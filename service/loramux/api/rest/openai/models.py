from typing import Any, Literal

from pydantic import BaseModel

from loramux.api import resources
from loramux.api.rest.endpoints import Endpoints
from loramux.api.rest.exchange import Exchange
from loramux.gateway import types

ENDPOINTS = Endpoints("infer", "openai")


class Model(resources.Model):
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


@ENDPOINTS.route("GET", "/v1/models", responses={200: ModelList})
async def list_models(exchange: Exchange) -> None:
    """List the bases and the caller's adapters."""
    models = await exchange.gateway.list_models(exchange.caller)
    await exchange.reply({"object": "list", "data": [_show(model, exchange.caller) for model in models]})


@ENDPOINTS.route("GET", "/v1/models/{model}", responses={200: Model})
async def get_model(exchange: Exchange) -> None:
    """Describe a model."""
    model = await exchange.gateway.get_model(exchange.caller, exchange.path["model"])
    await exchange.reply(_show(model, exchange.caller))


def _show(model: types.Model, caller: types.Caller) -> dict[str, Any]:
    owner = "loramux" if model.kind == "base" else caller.tenant_for("infer").name
    return Model.of(
        model, object="model", created=int(model.created_at.timestamp()), owned_by=owner
    ).model_dump()
