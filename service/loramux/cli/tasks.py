"""For each task: the request for a list of inputs, and its result as a table and as a file's cells."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from loramux.cli.client import route
from loramux.errors import InvalidInput

TaskName = Literal[
    "fill-mask",
    "text-classification",
    "token-classification",
    "text-generation",
    "summarization",
    "translation",
    "question-answering",
    "zero-shot-classification",
    "feature-extraction",
    "next-sentence-prediction",
    "attention",
]
Parameters = dict[str, Any]
Grid = tuple[list[str], list[list[Any]]]  # column names, rows


@dataclass(frozen=True, slots=True)
class Task:
    columns: tuple[str, ...]  # those that it adds to a file
    cells: Callable[[Any], tuple[Any, ...]]  # from the result for one input
    display: Callable[[Any], Grid | str]
    pair_keys: tuple[str, str] | None = None  # how it takes two texts
    needs_pair: bool = False

    def input(self, text: str, pair: str | None) -> Any:
        return (
            text
            if pair is None or self.pair_keys is None
            else dict(zip(self.pair_keys, (text, pair), strict=True))
        )


def request(task: TaskName, model: str, inputs: Any, parameters: Parameters) -> tuple[str, dict[str, Any]]:
    """A path and a body."""
    return route("models", model, task), {"inputs": inputs, "parameters": parameters}


def chat_request(
    model: str, messages: list[dict[str, str]], parameters: Parameters
) -> tuple[str, dict[str, Any]]:
    options = {
        "max_tokens" if name == "max_new_tokens" else name: value for name, value in parameters.items()
    }
    # Greedy, where OpenAI's default is to sample.
    defaults = {} if options.keys() & {"top_p", "top_k", "n"} else {"temperature": 0}
    return route("chat", "completions"), defaults | options | {"model": model, "messages": messages}


def chat_result(answer: dict[str, Any]) -> list[dict[str, str]]:
    """A chat completion, in the shape of text-generation's result."""
    return [{"generated_text": choice["message"]["content"]} for choice in answer["choices"]]


def streams(task: TaskName, parameters: Parameters) -> bool:
    """Whether the answer is one text, which can be printed as it arrives."""
    inner = parameters.get("generate_parameters")
    names = {*parameters, *(inner if isinstance(inner, dict) else ())}
    writes = task in ("text-generation", "summarization", "translation")
    return writes and names.isdisjoint(("n", "num_return_sequences", "return_full_text"))


def parse_parameters(settings: list[str] | None) -> Parameters:
    """`name=value`, where a value that is not JSON is text."""
    parameters = {}
    for setting in settings or []:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise InvalidInput(f"--parameter takes NAME=VALUE, such as top_k=3, and not {setting!r}.")
        try:
            parameters[name] = json.loads(value)
        except ValueError:
            parameters[name] = value
    return parameters


def _as_list(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


def _grid(*columns: str) -> Callable[[Any], Grid]:
    return lambda result: (list(columns), [[item[name] for name in columns] for item in _as_list(result)])


def _best(*fields: str) -> Callable[[Any], tuple[Any, ...]]:
    return lambda result: tuple(_as_list(result)[0][field] if result else None for field in fields)


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _masks(result: list[Any]) -> list[Any]:
    return result if isinstance(result[0], list) else [result]


def _mask_cells(result: list[Any]) -> tuple[Any, ...]:
    return tuple(_one_or_all([mask[0][field] for mask in _masks(result)]) for field in ("token_str", "score"))


def _mask_grid(result: list[Any]) -> Grid:
    numbered = enumerate(_masks(result), start=1)
    rows = [
        [number, item["token_str"], item["score"], item["sequence"]]
        for number, mask in numbered
        for item in mask
    ]
    return ["mask", "token", "score", "sequence"], rows


def _entity_grid(result: list[Any]) -> Grid:
    rows = [
        [
            item["word"],
            item.get("entity_group", item.get("entity")),
            item["score"],
            item["start"],
            item["end"],
        ]
        for item in result
    ]
    return ["word", "label", "score", "start", "end"], rows


def _attention_grid(result: dict[str, Any]) -> Grid:
    rows = zip(result["tokens"], result["weights"], strict=True)
    return ["", *result["tokens"]], [
        [token, *(f"{weight:.2f}" for weight in weights)] for token, weights in rows
    ]


def _text_task(field: str) -> Task:
    def texts(result: Any) -> list[str]:
        return [item[field] for item in _as_list(result)]

    return Task(
        (field,), lambda result: (_one_or_all(texts(result)),), lambda result: "\n\n".join(texts(result))
    )


_LABELS = (("predicted_label", "score"), _best("label", "score"), _grid("label", "score"))
_PAIR = ("text", "text_pair")

TASKS: dict[TaskName, Task] = {
    "fill-mask": Task(("predicted_token", "score"), _mask_cells, _mask_grid),
    "text-classification": Task(*_LABELS, pair_keys=_PAIR),
    "token-classification": Task(("entities",), lambda result: (result,), _entity_grid),
    "text-generation": _text_task("generated_text"),
    "summarization": _text_task("summary_text"),
    "translation": _text_task("translation_text"),
    "question-answering": Task(
        ("predicted_answer", "score", "start", "end"),
        _best("answer", "score", "start", "end"),
        _grid("answer", "score", "start", "end"),
        pair_keys=("question", "context"),
        needs_pair=True,
    ),
    "zero-shot-classification": Task(*_LABELS),
    "feature-extraction": Task(("embedding",), lambda result: (result,), json.dumps),
    "next-sentence-prediction": Task(*_LABELS, pair_keys=_PAIR, needs_pair=True),
    "attention": Task(
        ("tokens", "weights"), lambda result: (result["tokens"], result["weights"]), _attention_grid
    ),
}
