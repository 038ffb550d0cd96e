from pydantic import BaseModel

from loramux.api.tasks import decoding, decoding_rpc, rewriting
from loramux.api.tasks.base import Streaming, WireTask, Work, as_list
from loramux.v1 import inference_pb2


class TranslationOptions(rewriting.RewritingOptions):
    src_lang: str | None = None
    """With `tgt_lang`, picks among the checkpoint's language pairs, such as `en` and `de`."""
    tgt_lang: str | None = None


class TranslationRequest(rewriting.RewritingRequest):
    output_field = "translation_text"

    parameters: TranslationOptions | None = None

    def work(self) -> Work:
        options = self.parameters or TranslationOptions()
        parameters = options.for_engine(self.stream, src_lang=options.src_lang, tgt_lang=options.tgt_lang)
        return Work(as_list(self.inputs), parameters)


class Translation(BaseModel):
    translation_text: str


def _rpc_work(request: inference_pb2.TranslateRequest | inference_pb2.TranslateStreamRequest) -> Work:
    return rewriting.rpc_work(request, src_lang=request.src_lang or None, tgt_lang=request.tgt_lang or None)


TASK = WireTask(
    name="translation",
    summary="Translate a text",
    request=TranslationRequest,
    response=list[Translation] | list[list[Translation]],
    rpc="Translate",
    rpc_work=_rpc_work,
    rpc_results=decoding_rpc.whole_results,
    streaming=Streaming(decoding.GenerationEvent, "TranslateStream", decoding_rpc.streamed_results),
)
