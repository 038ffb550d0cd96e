"""Each task's inputs, parameters and results, the same whichever protocol brought them.

These are plain dataclasses and typed dicts, so that the engine runs without pydantic. `api/tasks/` derives the
JSON validation, the schema and the gRPC conversion from them. Ranges are checked here.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from loramux.errors import InvalidInput, TooLarge
from loramux.jobs import ToolCall

MAX_SEQUENCES = 128
MAX_BEAMS = 16
MAX_LABELS = 256
MAX_ALTERNATIVES = 20
MAX_CANDIDATES = 1000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1000
MAX_NGRAM = 64
MAX_BIASES = 1024
MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_ANSWER_TOKENS = 512  # of a span
MAX_TARGET_CHARACTERS = 200
MAX_PHRASE_CHARACTERS = 10_000  # of a prefix or a hypothesis, which goes with every input
MAX_SCHEMA_BYTES = 128 << 10

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
# A request has fields of its own for these, or they are arguments of transformers' `apply_chat_template`.
_RESERVED_VARIABLES = frozenset({
    "messages", "tools", "add_generation_prompt", "continue_final_message", "conversation", "chat_template",
    "tokenize", "sanitize_control_tokens", "return_assistant_tokens_mask",
})  # fmt: skip

T = TypeVar("T")
TruncationStrategy = Literal["longest_first", "only_first", "only_second"]


def option(default: T, description: str) -> T:
    """A field whose description goes in the OpenAPI schema."""
    return field(default=default, metadata={"description": description})


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (low <= value <= high and value != math.inf):
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        subject = name[0].upper() + name[1:] if " " in name else f"`{name}`"
        raise InvalidInput(f"{subject} must be {allowed}, not {value}.")


def check_biases(count: int) -> None:
    check_range("the number of entries in `logit_bias`", count, 0, MAX_BIASES)


@dataclass(frozen=True, slots=True)
class TextPair:
    text: str
    text_pair: str


@dataclass(frozen=True, slots=True)
class Question:
    question: str
    context: str


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # "system", "user", "assistant" or "tool"
    content: str
    name: str | None = None
    reasoning: str | None = None  # an assistant's
    tool_calls: Sequence[ToolCall] = ()  # an assistant's
    tool_call_id: str | None = None  # the call that a tool's message answers

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise InvalidInput(f"Only an assistant's message has `tool_calls`, not a {self.role}'s.")


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(
        default_factory=list
    )  # {"type": "function", "function": {"name", ...}}
    allowed_tools: list[str] | None = None  # the names of those that the reply may call; None is all
    must_call: bool = False
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # None is true, unless the final message is continued
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        check_range("the number of `messages`", len(self.messages), 0, MAX_MESSAGES)
        check_range("the number of `tools`", len(self.tools), 0, MAX_TOOLS)
        names = self.tool_names
        for name in names:
            if not _TOOL_NAME.fullmatch(name):
                raise InvalidInput(
                    f"A tool's name must be 1 to 128 letters, digits, `_`, `-` or `.`, not {name[:140]!r}."
                )
            if names.count(name) > 1:
                raise InvalidInput(f"Two tools are named `{name}`.")
        for name in self.allowed_tools or ():
            if name not in names:
                raise InvalidInput(f"`tool_choice` names {name[:140]!r}, which is not among `tools`.")
        if self.must_call and not self.callable_names:
            raise InvalidInput("`tool_choice` asks for a call, and there are no `tools`.")
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidInput("`add_generation_prompt` and `continue_final_message` cannot both be true.")
        for name in _RESERVED_VARIABLES.intersection(self.template_variables):
            raise InvalidInput(f"`chat_template_kwargs` may not set `{name}`.")

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def callable_names(self) -> list[str]:
        return self.tool_names if self.allowed_tools is None else self.allowed_tools

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(each.tool_calls or each.role == "tool" for each in self.messages)

    @property
    def adds_generation_prompt(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message


def texts_of(item: Any) -> list[str]:
    """The texts in one input. Token ids have none."""
    match item:
        case str():
            return [item]
        case TextPair(first, second) | Question(first, second):
            return [text for text in (first, second) if isinstance(text, str)]
        case Message():
            calls = (text for call in item.tool_calls for text in (call.id, call.name, call.arguments))
            return list(filter(None, [item.content, item.name, item.reasoning, item.tool_call_id, *calls]))
        case Chat():
            beside = [str(part) for part in (item.tools, item.template_variables) if part]
            return [text for message in item.messages for text in texts_of(message)] + beside
    return []


class Label(TypedDict):
    label: str
    score: float


class Candidate(TypedDict):
    score: float
    token: int
    token_str: str
    sequence: str


class Span(TypedDict):
    """`start` and `end` count code points in the text."""

    score: float
    start: int
    end: int


class Entity(Span):
    entity_group: str
    word: str


class TaggedToken(Span):
    entity: str
    index: int
    word: str


class AnswerSpan(Span):
    answer: str


class Attention(TypedDict):
    """`weights[i][j]` is how much token i looks at token j."""

    tokens: list[str]
    weights: list[list[float]]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


@dataclass(frozen=True, slots=True)
class FillMaskParameters:
    """Input: a text. Result: for each mask, a list of `Candidate`."""

    top_k: int = option(5, "Candidates for each mask. Default 5.")
    targets: list[str] | None = option(None, "Scores only these words.")
    truncation: bool = False

    def __post_init__(self) -> None:
        check_range("top_k", self.top_k, 1, MAX_CANDIDATES)
        if self.targets is not None:
            check_range("the number of targets", len(self.targets), 1, MAX_CANDIDATES)
            check_range("a target's length", max(map(len, self.targets)), 0, MAX_TARGET_CHARACTERS)


@dataclass(frozen=True, slots=True)
class ClassificationParameters:
    """Input: a text or a `TextPair`. Result: a list of `Label`, best first.

    `next-sentence-prediction` takes these too, with pairs only.
    """

    top_k: int | None = option(None, "Labels for each input. Default all.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = option(
        None, "Default softmax; sigmoid for a multi-label head or a single output; none for regression."
    )
    truncation: TruncationStrategy | None = None

    def __post_init__(self) -> None:
        check_range("top_k", self.top_k, 1)


@dataclass(frozen=True, slots=True)
class TaggingParameters:
    """Input: a text. Result: a list of `Entity`, or of `TaggedToken` with the strategy "none"."""

    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = option(
        "first", "How tokens are joined into spans. Default `first`."
    )
    ignore_labels: list[str] = field(
        default_factory=lambda: ["O"], metadata={"description": 'Labels to leave out. Default `["O"]`.'}
    )
    stride: int | None = option(
        None, "Tokens that neighbouring windows share. Default a quarter of the window."
    )

    def __post_init__(self) -> None:
        check_range("stride", self.stride, 0)


@dataclass(frozen=True, slots=True)
class GenerationParameters:
    """Input: a text, a list of token ids or a `Chat`. Result: a list of `loramux.jobs.Generation`.

    Where generation_config.json has a key for a parameter, None is the adapter's or the base's own value.
    """

    max_new_tokens: int | None = None  # refused if it does not fit; 0 only scores the prompt
    default_new_tokens: int | None = 256  # if no limit is given; cut to what fits, and None is all that fits
    max_length: int | None = None  # prompt and answer together
    truncate: int | None = None  # keep only the prompt's last tokens
    num_return_sequences: int = 1
    do_sample: bool | None = None  # None is true if there is a `temperature`
    samples_by_default: bool = False  # if neither the request nor the model says
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: list[str] | None = None
    stop_token_ids: list[int] = field(default_factory=list)  # each ends the answer, and is not in its text
    tokens_before_stop: int = 0  # a stop string that ends in the first this many is ordinary text
    ignore_eos: bool = False
    top_logprobs: int = 0  # how many `alternatives` each token carries
    prompt_logprobs: bool = False
    json_schema: dict[str, Any] | None = None  # the answer is JSON that fits it
    min_new_tokens: int | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None  # a stream then comes all at once, at the end
    length_penalty: float | None = None
    early_stopping: bool | None = None

    def __post_init__(self) -> None:
        check_range("max_new_tokens", self.max_new_tokens, 0)
        check_range("max_length", self.max_length, 1)
        check_range("truncate", self.truncate, 1)
        check_range("num_return_sequences", self.num_return_sequences, 1, MAX_SEQUENCES)
        check_range("temperature", self.temperature, 0, 1000)
        check_range("top_k", self.top_k, 0)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
        check_range("seed", self.seed, -(2**63), 2**64 - 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("top_logprobs", self.top_logprobs, 0, MAX_ALTERNATIVES)
        check_range("min_new_tokens", self.min_new_tokens, 0)
        check_range("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_NGRAM)
        check_range("num_beams", self.num_beams, 1, MAX_BEAMS)
        check_range("length_penalty", self.length_penalty, -10, 10)
        check_biases(len(self.logit_bias))
        for bias in self.logit_bias.values():
            check_range("logit_bias", bias, -100, 100)
        check_range("the number of stop strings", len(self.stop or ()), 0, MAX_STOP_STRINGS)
        check_range("the number of `stop_token_ids`", len(self.stop_token_ids), 0, MAX_STOP_STRINGS)
        for stop in self.stop or ():
            check_range("a stop string's length", len(stop), 1, MAX_STOP_CHARACTERS)


@dataclass(frozen=True, slots=True)
class Seq2SeqParameters:
    """For `summarization` and `translation`. Input: a text. Result: a list of `loramux.jobs.Generation`."""

    generation: GenerationParameters = field(default_factory=GenerationParameters)
    truncation: bool = False
    prefix: str | None = None  # goes before the text; None is the checkpoint's own for the task
    src_lang: str | None = None  # with `tgt_lang`, picks among the checkpoint's language pairs
    tgt_lang: str | None = None

    def __post_init__(self) -> None:
        check_range("the length of `prefix`", len(self.prefix or ""), 0, MAX_PHRASE_CHARACTERS)


def generation_of(parameters: object) -> GenerationParameters | None:
    """The generation parameters within any task's parameters, or None if it generates no text."""
    if isinstance(parameters, Seq2SeqParameters):
        return parameters.generation
    return parameters if isinstance(parameters, GenerationParameters) else None


@dataclass(frozen=True, slots=True)
class AnsweringParameters:
    """Input: a `Question`. Result: a list of `AnswerSpan`, best first."""

    top_k: int = option(1, "Answers for each question. Default 1; more gives a list.")
    max_answer_len: int = option(15, "In tokens. Default 15.")
    max_seq_len: int | None = option(
        None, "Tokens in a window. Default 384, or the model's window if smaller."
    )
    doc_stride: int | None = option(None, "Tokens that neighbouring windows share. Default up to 128.")
    handle_impossible_answer: bool = option(False, "Lets the empty answer compete.")
    align_to_words: bool = option(True, "Widens an answer to whole words. Default true.")

    def __post_init__(self) -> None:
        check_range("top_k", self.top_k, 1, MAX_CANDIDATES)
        check_range("max_answer_len", self.max_answer_len, 1, MAX_ANSWER_TOKENS)
        check_range("max_seq_len", self.max_seq_len, 16)
        check_range("doc_stride", self.doc_stride, 0)


@dataclass(frozen=True, slots=True)
class ZeroShotParameters:
    """Input: a text. Result: a list of `Label`, best first."""

    candidate_labels: list[str] = field(metadata={"description": "A list, or one text with commas between."})
    hypothesis_template: str = option(
        "This example is {}.", "Each label takes the place of `{}`. Default `This example is {}.`"
    )
    multi_label: bool = option(False, "Scores each label by itself, so that the scores need not sum to 1.")
    truncation: bool = option(False, "Cuts the text, and never the hypothesis.")

    def __post_init__(self) -> None:
        check_range("the number of `candidate_labels`", len(self.candidate_labels), 1, MAX_LABELS)
        if "{}" not in self.hypothesis_template:
            raise InvalidInput("`hypothesis_template` must hold {}, where each label goes.")
        if not all(label.strip() for label in self.candidate_labels):
            raise InvalidInput("`candidate_labels` holds an empty label.")
        template, longest = self.hypothesis_template, max(map(len, self.candidate_labels))
        length = max(len(template), len(template) + template.count("{}") * (longest - 2))
        if length > MAX_PHRASE_CHARACTERS:
            raise TooLarge(
                f"With a label in it, `hypothesis_template` has {length:,} characters, and the limit is "
                f"{MAX_PHRASE_CHARACTERS:,}."
            )


@dataclass(frozen=True, slots=True)
class EmbeddingParameters:
    """Input: a text, or token ids with their special tokens. Result: a list of floats."""

    normalize: bool | None = option(None, "Scales each vector to length 1.")
    truncate: bool = option(False, "Cuts a text that is longer than the window, which is otherwise refused.")
    truncation_direction: Literal["left", "right"] | None = option(
        None, "The side that is cut. Default the tokenizer's own, which is usually `right`."
    )
    dimensions: int | None = option(None, "Keeps this many of the vector's first numbers.")
    prompt_name: str | None = option(None, "One of the checkpoint's prompts, such as `query`, to put first.")

    def __post_init__(self) -> None:
        check_range("dimensions", self.dimensions, 1)


@dataclass(frozen=True, slots=True)
class RerankParameters:
    """Input: a `TextPair` of the query and a document. Result: a score from 0 to 1."""

    truncation: bool = True
    max_tokens_per_doc: int | None = None

    def __post_init__(self) -> None:
        check_range("max_tokens_per_doc", self.max_tokens_per_doc, 1)


@dataclass(frozen=True, slots=True)
class TokenizeParameters:
    """Input: a text or a `Chat`. Result: `Tokens`."""

    add_special_tokens: bool | None = None  # None is true for a text; a chat's template writes its own
    return_token_strs: bool = False


@dataclass(frozen=True, slots=True)
class AttentionParameters:
    """Input: a short text. Result: an `Attention`."""

    layer: int = option(-1, "From 0, or negative from the end. Default the last.")
    head: int | None = option(None, "From 0. Default the mean of the heads.")
