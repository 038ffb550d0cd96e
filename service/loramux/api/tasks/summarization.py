from pydantic import BaseModel

from loramux.api.tasks import decoding, decoding_rpc, rewriting
from loramux.api.tasks.base import Streaming, WireTask


class SummarizationRequest(rewriting.RewritingRequest):
    output_field = "summary_text"


class Summary(BaseModel):
    summary_text: str


TASK = WireTask(
    name="summarization",
    summary="Shorten a text",
    request=SummarizationRequest,
    response=list[Summary] | list[list[Summary]],
    rpc="Summarize",
    rpc_work=rewriting.rpc_work,
    rpc_results=decoding_rpc.whole_results,
    streaming=Streaming(decoding.GenerationEvent, "SummarizeStream", decoding_rpc.streamed_results),
)
