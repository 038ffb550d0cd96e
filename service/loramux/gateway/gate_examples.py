"""A gate's examples: checking them, and turning them into the cases that `loramux eval` scores."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from loramux import parameters as types
from loramux.datafiles.cases import Case
from loramux.datafiles.examples import MASKS
from loramux.datafiles.measures import CLASSIFYING, TEXT_FIELDS, labels_for
from loramux.datafiles.spelling import spellings
from loramux.datafiles.tags import kinds_of
from loramux.errors import InvalidInput, TooLarge
from loramux.gateway.names import quoted
from loramux.store.gates import GateContent
from loramux.store.records import Adapter
from loramux.text.tagging import Span

MAX_EXAMPLES = 10_000
MAX_BYTES = 4 << 20  # of the examples, as JSON

# For each task that a gate can judge: the measure of `loramux eval` that it uses, and the task's parameters.
_TASKS: dict[str, tuple[str, Any]] = {
    "text-classification": ("accuracy", types.ClassificationParameters),
    "next-sentence-prediction": ("accuracy", types.ClassificationParameters),
    "zero-shot-classification": ("accuracy", types.ZeroShotParameters),
    "fill-mask": ("accuracy", types.FillMaskParameters),
    "token-classification": ("entity_f1", types.TaggingParameters),
    "question-answering": ("exact_match", types.AnsweringParameters),
    "text-generation": ("exact_match", types.GenerationParameters),
    "summarization": ("exact_match", types.Seq2SeqParameters),
    "translation": ("exact_match", types.Seq2SeqParameters),
}


def metric_of(task: str) -> str:
    return _TASKS[task][0]


def checked(content: GateContent, adapter: Adapter) -> GateContent:
    """The gate, with its labels spelled as the adapter spells them."""
    task, examples = content.task, content.examples
    if task not in _TASKS:
        raise InvalidInput(f"A gate cannot judge {quoted(task)}. It can judge {', '.join(_TASKS)}.")
    types.check_range("min_score", content.min_score, 0, 1)
    types.check_range("max_drop", content.max_drop, 0, 1)
    if not examples:
        raise InvalidInput("A gate needs at least one of `examples`.")
    if len(examples) > MAX_EXAMPLES:
        raise TooLarge(f"There are {len(examples):,} examples, and the limit is {MAX_EXAMPLES:,}.")
    if (size := len(json.dumps(examples, ensure_ascii=False).encode())) > MAX_BYTES:
        raise TooLarge(f"The examples take {size:,} bytes as JSON, and the limit is {MAX_BYTES:,}.")
    serving = [each for each in (*adapter.versions.values(), adapter.main_version) if task in each.tasks]
    if not serving:
        served = ", ".join(adapter.main_version.tasks)
        raise InvalidInput(f"No version of `{adapter.name}` serves {task}. It serves {served}.")
    if task != "zero-shot-classification":
        parameters_of(task, content.parameters)
    return dataclasses.replace(content, examples=_respelled(content, labels_for(task, serving[-1].labels)))


def cases_of(content: GateContent) -> list[Case]:
    cases = []
    for index, example in enumerate(content.examples):
        try:
            input_of(content.task, example["inputs"])
            expected = _expected(content.task, example["inputs"], example["expected"])
        except InvalidInput as error:
            raise InvalidInput(f"Example {index}: {error}") from None
        cases.append(Case(index, example["inputs"], expected))
    return cases


def input_of(task: str, inputs: Any) -> Any:
    """An example's `inputs` as the engine takes it."""
    match task, inputs:
        case "question-answering", {"question": str(question), "context": str(context)}:
            return types.Question(question, context)
        case "question-answering", _:
            raise InvalidInput("`inputs` must be an object with `question` and `context`.")
        case "text-classification" | "next-sentence-prediction", {"text": str(text), "text_pair": str(pair)}:
            return types.TextPair(text, pair)
        case "next-sentence-prediction", _:
            raise InvalidInput("`inputs` must be an object with `text` and `text_pair`.")
        case "fill-mask", str() if sum(map(inputs.count, MASKS)) != 1:
            raise InvalidInput("`inputs` must hold exactly one mask.")
        case "text-generation", [_, *_]:
            return types.Chat(list(map(_message, inputs)))
        case _, str() if inputs.strip():
            return inputs
    raise InvalidInput("`inputs` must be one text that is not empty.")


def parameters_of(task: str, values: dict[str, Any]) -> Any:
    """Generation is greedy, so that the same version always gets the same score."""
    kind, values = _TASKS[task][1], dict(values)
    if task in TEXT_FIELDS:
        own: dict[str, Any] = {
            name: values.pop(name) for name in ("max_new_tokens", "stop") if name in values
        }
        own["do_sample"] = False
        values |= (
            own if kind is types.GenerationParameters else {"generation": types.GenerationParameters(**own)}
        )
    if kind is types.ClassificationParameters and "truncation" in values:
        values["truncation"] = "longest_first" if values["truncation"] else None
    for name in values.keys() - kind.__dataclass_fields__.keys():
        raise InvalidInput(f"`parameters.{name}` does not apply to {task}.")
    return kind(**values)


def result_of(task: str, result: Any) -> Any:
    """An engine's result as the task's route gives it."""
    if task in TEXT_FIELDS:
        return [{TEXT_FIELDS[task]: result[0].text}]
    return result[0] if task == "fill-mask" else result


def _message(message: Any) -> types.Message:
    match message:
        case {"role": "system" | "user" | "assistant" as role, "content": str(content)} if len(message) == 2:
            return types.Message(role, content)
    raise InvalidInput(
        "Each message must have only a `role` (system, user or assistant) and a text as `content`."
    )


def _expected(task: str, inputs: Any, expected: Any) -> Any:
    if task == "token-classification":
        if not isinstance(expected, list):
            raise InvalidInput("`expected` must be a list of spans.")
        return sorted({_span(span, len(inputs)) for span in expected}, key=lambda span: span.start)
    if task in (*CLASSIFYING, "question-answering"):
        values = expected if isinstance(expected, list) else [expected]
        if not all(type(value) in (str, int) for value in values):
            raise InvalidInput("`expected` must be a text, or a list of them.")
        return sorted(set(map(str, values))) or ([""] if task == "question-answering" else [])
    if not isinstance(expected, str):
        raise InvalidInput("`expected` must be a text.")
    return expected


def _span(span: Any, length: int) -> Span:
    match span:
        case {"start": int(start), "end": int(end)} if isinstance(
            kind := span.get("entity_group", span.get("label")), str
        ):
            if not 0 <= start < end <= length:
                raise InvalidInput(
                    f"A span goes from {start} to {end}, and the text has {length} characters."
                )
            return Span(kind, start, end)
    raise InvalidInput("Each span must have `entity_group` or `label`, `start` and `end`.")


def _respelled(content: GateContent, known: Sequence[str]) -> list[dict[str, Any]]:
    cases, tags = cases_of(content), content.task == "token-classification"
    if not (tags or content.task in CLASSIFYING):
        return content.examples
    counts = Counter(each.kind if tags else each for case in cases for each in case.expected)
    if content.task == "zero-shot-classification":
        parameters_of(content.task, content.parameters | {"candidate_labels": list(counts)})
    known = kinds_of(known) if tags else known
    spelled = spellings(counts, known, lambda notice: None)
    if known and counts and set(spelled.values()).isdisjoint(known):
        theirs, own = (", ".join(map(quoted, list(labels)[:4])) for labels in (counts, known))
        raise InvalidInput(f"The examples' labels ({theirs}) are not the adapter's ({own}).")

    def written(expected: list[Any]) -> Any:
        if tags:
            return [
                {"entity_group": spelled[kind], "start": start, "end": end} for kind, start, end in expected
            ]
        return spelled[expected[0]] if len(expected) == 1 else [spelled[label] for label in expected]

    return [{"inputs": case.input, "expected": written(case.expected)} for case in cases]
