"""The tasks that generate text, in the JSON of text-generation-inference and transformers' pipelines."""

from collections import Counter
from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from typing_extensions import TypedDict

from loramux.api.generation import (
    GeneratedToken,
    SamplingOptions,
    checked_schema,
    generation_parameters,
    show_token,
    show_tokens,
)
from loramux.api.tasks import generative_rpc
from loramux.api.tasks.base import Stream, Streaming, TaskRequest, TruncationFlag, WireTask, Work, as_list
from loramux.api.validation import Ignored, Int32, Only, StrictModel, given
from loramux.errors import InvalidInput
from loramux.gateway.types import Answer
from loramux.jobs import Delta, FinishReason, Generation
from loramux.parameters import GenerationParameters, Seq2SeqParameters, check_range


class Grammar(StrictModel):
    type: Literal["json", "json_schema"]
    value: dict[str, Any] | str
    """A JSON Schema. With `json_schema` it may be wrapped as `{"name", "schema"}`."""

    def as_schema(self) -> dict[str, Any]:
        schema = checked_schema("grammar.value", self.value)
        if self.type == "json_schema" and "schema" in schema:
            return checked_schema("grammar.value.schema", schema["schema"])
        return schema


class DecodingOptions(SamplingOptions):
    max_new_tokens: Int32 | None = None
    """Default the model's own limit, or else 256, and at most what fits in the window."""
    min_new_tokens: Int32 | None = None
    """The end token is barred until the answer has this many."""
    max_length: Int32 | None = None
    """The limit for prompt and answer together. On an encoder-decoder, for the start token and the answer."""
    num_return_sequences: Int32 | None = None
    do_sample: bool | None = None
    """Default true with `temperature`, `top_k`, `top_p`, `min_p`, or several sequences. Else the model's own."""
    no_repeat_ngram_size: Int32 | None = None
    """No run of this many tokens comes twice. 0 turns it off."""
    num_beams: Int32 | None = None
    """Beam search. Default the checkpoint's own."""
    length_penalty: float | None = None
    """A beam's score is divided by its length to this power."""
    early_stopping: bool | None = None
    """Ends beam search once `num_beams` answers are whole."""
    grammar: Grammar | None = None
    best_of: Annotated[Any, Only(1)] = None
    typical_p: Annotated[Any, Only(1.0)] = None
    watermark: Annotated[Any, Only(False)] = None
    pad_token_id: Ignored = None
    use_cache: Ignored = None

    def for_generation(self, stream: bool | None, **more: Any) -> GenerationParameters:
        values = self.sampling_values() | given(json_schema=self.grammar and self.grammar.as_schema(), **more)
        return generation_parameters(values, bool(stream))


class GenerationOptions(DecodingOptions):
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    """Adds the prompt's tokens to `details`."""
    top_n_tokens: Int32 | None = None
    """Adds this many of the likeliest tokens at each position to `details`."""
    truncation: Annotated[Any, Only(False, "do_not_truncate", advice="Use `truncate`.")] = None

    def for_engine(self, stream: bool | None) -> GenerationParameters:
        return self.for_generation(
            stream, top_logprobs=self.top_n_tokens, prompt_logprobs=self.decoder_input_details
        )


class GenerateParameters(DecodingOptions):
    min_length: Int32 | None = None
    """As `min_new_tokens`, counting the start token too."""


class Seq2SeqOptions(GenerateParameters):
    generate_parameters: GenerateParameters | None = None
    """Its fields may also stand beside it."""
    truncation: TruncationFlag | None = None
    prefix: str | None = None
    """Goes before the text. Default the checkpoint's own for the task."""
    clean_up_tokenization_spaces: Annotated[Any, Only(False)] = None

    def for_engine(self, stream: bool | None) -> Seq2SeqParameters:
        options = self.joined_with("generate_parameters")
        least = options.min_new_tokens
        if options.min_length is not None:
            if least is not None:
                raise InvalidInput("Give `min_length` or `min_new_tokens`, not both.")
            check_range("min_length", options.min_length, 0)
            least = max(options.min_length - 1, 0)
        generation = options.for_generation(stream, min_new_tokens=least)
        return Seq2SeqParameters(generation, **self.values_for(Seq2SeqParameters))


class TranslationOptions(Seq2SeqOptions):
    src_lang: str | None = None
    """With `tgt_lang`, the languages by the checkpoint's codes, such as `en` for T5 or `eng_Latn` for NLLB."""
    tgt_lang: str | None = None


class GenerationSummary(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    input_length: int
    seed: int | None
    prefill: list[GeneratedToken]


class GenerationDetails(GenerationSummary):
    tokens: list[GeneratedToken]
    top_tokens: NotRequired[list[list[GeneratedToken]]]


class GeneratedText(TypedDict):
    generated_text: str
    details: NotRequired[GenerationDetails]


class Summary(TypedDict):
    summary_text: str


class Translation(TypedDict):
    translation_text: str


class GenerationEvent(TypedDict):
    """`sequence` counts from 0, through each input's sequences; `index` counts its tokens from 1."""

    index: int
    sequence: int
    token: GeneratedToken
    top_tokens: NotRequired[list[GeneratedToken]]
    generated_text: str | None
    details: GenerationSummary | None


class GenerativeRequest(TaskRequest):
    stream: bool | None = None
    """Answers with server-sent events."""

    async def events(self, stream: Stream) -> AsyncGenerator[list[Any], None]:
        counts: Counter[int] = Counter()

        def event(delta: Delta) -> GenerationEvent:
            counts[delta.index] += 1
            shown = GenerationEvent(
                index=counts[delta.index],
                sequence=delta.index,
                token=show_token(delta.token),
                generated_text=self._text(delta.index, delta.finished) if delta.finished else None,
                details=_summary(delta.finished) if delta.finished else None,
            )
            if delta.token.alternatives:
                shown["top_tokens"] = show_tokens(delta.token.alternatives)
            return shown

        async for deltas in stream:
            yield [event(delta) for delta in deltas]

    def _text(self, sequence: int, generation: Generation) -> str:
        return generation.text


class TextGenerationRequest(GenerativeRequest):
    parameters: GenerationOptions | None = None

    def work(self) -> Work:
        return Work(as_list(self.inputs), (self.parameters or GenerationOptions()).for_engine(self.stream))

    def results(self, answer: Answer) -> list[Any]:
        return [
            [self._output(index * len(generations), generation) for generation in generations]
            for index, generations in enumerate(answer.results)
        ]

    def _text(self, sequence: int, generation: Generation) -> str:
        options = self.parameters
        if options and options.return_full_text:
            return as_list(self.inputs)[sequence // (options.num_return_sequences or 1)] + generation.text
        return generation.text

    def _output(self, sequence: int, generation: Generation) -> GeneratedText:
        options, tokens = self.parameters, generation.tokens
        output = GeneratedText(generated_text=self._text(sequence, generation))
        if options and (options.details or options.decoder_input_details or options.top_n_tokens):
            output["details"] = {**_summary(generation), "tokens": show_tokens(tokens)}
            if options.top_n_tokens:
                output["details"]["top_tokens"] = [show_tokens(token.alternatives) for token in tokens]
        return output


class SummarizationRequest(GenerativeRequest):
    output_field: ClassVar[str] = "summary_text"
    parameters: Seq2SeqOptions | None = None

    def work(self) -> Work:
        return Work(as_list(self.inputs), (self.parameters or Seq2SeqOptions()).for_engine(self.stream))

    def results(self, answer: Answer) -> list[Any]:
        return [[{self.output_field: one.text} for one in sequences] for sequences in answer.results]

    def respond(self, answer: Answer) -> Any:
        """As transformers' pipelines: lists are nested only for several inputs with several sequences each."""
        results = self.results(answer)
        if isinstance(self.inputs, list) and len(results[0]) > 1:
            return results
        return [output for outputs in results for output in outputs]


class TranslationRequest(SummarizationRequest):
    output_field = "translation_text"
    parameters: TranslationOptions | None = None


def _summary(generation: Generation) -> GenerationSummary:
    return {
        "finish_reason": generation.finish_reason,
        "generated_tokens": len(generation.tokens),
        "input_length": generation.prompt_tokens,
        "seed": generation.seed,
        "prefill": show_tokens(generation.prompt),
    }


def _task(name: str, summary: str, request: type[TaskRequest], output: Any, rpc: str) -> WireTask:
    work = generative_rpc.generation_work if rpc == "Generate" else generative_rpc.seq2seq_work
    streaming = Streaming(GenerationEvent, f"{rpc}Stream", generative_rpc.streamed_results)
    response = list[output] | list[list[output]]
    return WireTask(name, summary, request, response, rpc, work, generative_rpc.whole_results, streaming)


TASKS = [
    _task("text-generation", "Continue a text", TextGenerationRequest, GeneratedText, "Generate"),
    _task("summarization", "Shorten a text", SummarizationRequest, Summary, "Summarize"),
    _task("translation", "Translate a text", TranslationRequest, Translation, "Translate"),
]
