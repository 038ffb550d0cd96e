"""Reranking, in the JSON that Cohere's and Jina's clients send."""

import os
from typing import Any, NotRequired

from typing_extensions import TypedDict

from loramux.api.rest.inference import job_router
from loramux.api.tasks.base import JobRequest, Work
from loramux.api.validation import Ignored, Int32, Items, StrictModel
from loramux.gateway.types import Answer
from loramux.parameters import RerankParameters, TextPair, check_range


class Document(StrictModel):
    text: str


class RerankRequest(JobRequest):
    model: str
    query: str
    documents: Items[str | Document]
    top_n: Int32 | None = None
    """Default all."""
    return_documents: bool | None = None
    truncation: bool | None = None
    """Cuts a pair that is longer than the window. Default true; with false it is refused."""
    max_tokens_per_doc: Int32 | None = None
    user: Ignored = None

    @property
    def _texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def work(self) -> Work:
        check_range("top_n", self.top_n, 1)
        pairs = [TextPair(self.query, text) for text in self._texts]
        return Work(pairs, RerankParameters(**self.values_for(RerankParameters)))

    def respond(self, answer: Answer) -> Any:
        scores, texts = answer.results, self._texts
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
        ]
        usage = {"total_tokens": answer.prompt_tokens}
        return {
            "id": f"rerank-{os.urandom(12).hex()}",
            "model": answer.model,
            "results": results,
            "usage": usage,
        }


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[RankedDocument]
    usage: dict[str, int]


ROUTERS = [
    job_router(
        f"/{version}/rerank",
        RerankRequest,
        task="rerank",
        protocol="rest",
        name=f"rerank_{version}",
        summary="Order documents by how well they answer a query",
        response=Ranking,
    )
    for version in ("v1", "v2")
]
