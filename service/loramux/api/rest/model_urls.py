"""What Hugging Face's `InferenceClient` posts to when it is given a model's URL without a task."""

import dataclasses
from typing import Any

import numpy as np
from fastapi import Response

from loramux.api.rest.inference import JOB_PARAMETERS, job_router, run_job
from loramux.api.rest.openai import chat, shared
from loramux.api.rest.routing import ApiRequest, create_router
from loramux.api.tasks import TASKS
from loramux.api.tasks.base import JobRequest, Work
from loramux.api.tasks.obvious import obvious_task
from loramux.api.tasks.single_pass import EmbeddingOptions
from loramux.api.validation import Ignored, Items, StrictModel
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.parameters import EmbeddingParameters


class Sentences(StrictModel):
    source_sentence: str
    sentences: Items[str]


class SimilarityRequest(JobRequest):
    inputs: Sentences
    parameters: EmbeddingOptions | None = None
    options: Ignored = None

    def work(self) -> Work:
        if not self.inputs.sentences:
            raise InvalidInput("`inputs.sentences` is empty. Send at least one.")
        values: dict[str, Any] = self.parameters.values_for(EmbeddingParameters) if self.parameters else {}
        texts = [self.inputs.source_sentence, *self.inputs.sentences]
        return Work(texts, dataclasses.replace(EmbeddingParameters(**values), normalize=True))

    def respond(self, answer: Answer) -> Any:
        vectors = np.array(answer.results)
        return (vectors[1:] * vectors[0]).sum(1).tolist()


class ModelChatRequest(chat.ChatRequest):
    model: Ignored = None  # The path names it. The client puts its own URL here.


BARE = create_router("infer", "rest", task="")


@BARE.post("/v1/models/{model}", response_model=Any, openapi_extra={"parameters": JOB_PARAMETERS})
async def run_obvious_task(request: ApiRequest, body: dict[str, Any]) -> Response:
    """Run the task that the body or the model makes obvious."""
    kind: type[JobRequest]
    if isinstance(body.get("inputs"), dict) and "source_sentence" in body["inputs"]:
        request.task, kind = "feature-extraction", SimilarityRequest
    else:
        request.task = await _task_of(request, body)
        kind = TASKS[request.task].request
    return await run_job(request, kind.parse(body), "rest")


async def _task_of(request: ApiRequest, body: dict[str, Any]) -> str:
    match body.get("parameters"):
        case {"candidate_labels": str() | list()}:
            return "zero-shot-classification"
        case {"src_lang": str()} | {"tgt_lang": str()}:
            return "translation"
    model = await request.gateway.models.get(request.caller, request.model)
    return obvious_task(model, f"Post to /v1/models/{model.id}/TASK.")


ROUTERS = [
    BARE,
    job_router(
        "/v1/models/{model}/sentence-similarity",
        SimilarityRequest,
        task="feature-extraction",
        protocol="rest",
        name="sentence_similarity",
        summary="Give the cosine between one text's vector and each of the others'",
        response=list[float],
    ),
    job_router(
        "/v1/models/{model}/v1/chat/completions",
        ModelChatRequest,
        task=shared.TASK,
        protocol="openai",
        name="create_chat_completion_of_model",
        summary="Answer a conversation, with the model in the path",
        response=chat.ChatCompletion,
        event=chat.ChatChunk,
    ),
]
