import base64
import struct
from typing import Any, Literal

from pydantic import BaseModel

from loramux.api.rest.inference import job_router
from loramux.api.rest.openai import shared
from loramux.api.tasks.base import JobRequest, Work
from loramux.api.tasks.single_pass import EmbeddingOptions
from loramux.api.validation import Ignored
from loramux.gateway.types import Answer
from loramux.parameters import EmbeddingParameters


class EmbeddingRequest(JobRequest, EmbeddingOptions):
    model: str
    input: shared.Prompts
    """Token ids are the model's own, with its special tokens."""
    encoding_format: Literal["float", "base64"] | None = None
    """`base64` is of little-endian 32-bit floats."""
    user: Ignored = None

    def work(self) -> Work:
        # OpenAI's vectors have length 1, and its users take their dot product for the cosine.
        values: dict[str, Any] = {"normalize": True} | self.values_for(EmbeddingParameters)
        return Work(shared.each_prompt(self.input), EmbeddingParameters(**values))

    def respond(self, answer: Answer) -> Any:
        vectors = map(_as_base64, answer.results) if self.encoding_format == "base64" else answer.results
        return {
            "object": "list",
            "model": answer.model,
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
        }


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


ROUTER = job_router(
    "/v1/embeddings",
    EmbeddingRequest,
    task="feature-extraction",
    protocol="openai",
    name="create_embedding",
    summary="Give a vector for each input",
    response=EmbeddingList,
)
