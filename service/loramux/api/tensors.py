"""The Open Inference Protocol's tensors as a task's request, and its results as tensors. For REST and gRPC."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import orjson

from loramux.api.tasks import TASKS
from loramux.api.tasks.base import TaskRequest
from loramux.api.tasks.obvious import obvious_task
from loramux.errors import InvalidInput, TooLarge
from loramux.gateway.gateway import Gateway
from loramux.gateway.names import quoted
from loramux.gateway.types import Answer, Caller

SERVER_METADATA = {"name": "loramux", "version": version("loramux"), "extensions": ["binary_tensor_data"]}

_LABELS = {"label": "BYTES", "score": "FP32"}
# The outputs beside `result`, with their types.
_OUTPUTS = {
    **dict.fromkeys(("text-classification", "zero-shot-classification", "next-sentence-prediction"), _LABELS),
    **{task.name: {"text": "BYTES"} for task in TASKS.values() if task.streaming},
    "feature-extraction": {"embedding": "FP32"},
}
# What `text` and `text_pair` are called in the JSON of the tasks that take a pair.
_PAIRS = {
    **dict.fromkeys(("text-classification", "next-sentence-prediction"), ("text", "text_pair")),
    "question-answering": ("question", "context"),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: list[int]
    data: Sequence[Any]  # flat: texts, or numbers

    def raw(self) -> bytes:
        """Little-endian. Each text comes after its length in four bytes."""
        if self.datatype == "FP32":
            return np.asarray(self.data, "<f4").tobytes()
        return b"".join(struct.pack("<I", len(item)) + item for item in map(str.encode, self.data))


def model_name(name: str, number: str) -> str:
    return f"{name}@{number}" if number else name


async def model_metadata(gateway: Gateway, caller: Caller, name: str) -> dict[str, Any]:
    """The tensors are those of any task that the model serves."""
    model = await gateway.models.get(caller, name)
    inputs = ["text", *(["text_pair"] if _PAIRS.keys() & set(model.tasks) else [])]
    outputs = {"result": "BYTES"} | {k: v for task in model.tasks for k, v in _OUTPUTS.get(task, {}).items()}
    return {
        "name": name.partition("@")[0],
        "versions": list(map(str, model.versions)),
        "platform": "loramux",
        "inputs": [{"name": each, "datatype": "BYTES", "shape": [-1]} for each in inputs],
        "outputs": [
            {"name": each, "datatype": datatype, "shape": [-1, -1] if each == "embedding" else [-1]}
            for each, datatype in outputs.items()
        ],
    }


async def choose_task(gateway: Gateway, caller: Caller, model: str, parameters: dict[str, Any]) -> str:
    task = parameters.get("task")
    if task is None:
        return obvious_task(await gateway.models.get(caller, model), "Name one as the parameter `task`.")
    if not isinstance(task, str) or task not in TASKS:
        raise InvalidInput(f"The parameter `task` must be one of {', '.join(TASKS)}.")
    return task


def split_texts(name: str, raw: bytes, limit: int) -> list[str]:
    """The reverse of `Tensor.raw`, for at most `limit` texts."""
    items: list[bytes] = []
    at = 0
    while at < len(raw):
        start = at + 4
        at = start + int.from_bytes(raw[at:start], "little")
        if at > len(raw):
            raise InvalidInput(f"The bytes of the input {quoted(name)} end inside a text.")
        if len(items) == limit:
            raise TooLarge(f"The input {quoted(name)} has more than {limit} texts, which is the limit.")
        items.append(raw[start:at])
    return decoded(name, items)


def decoded(name: str, items: Sequence[bytes]) -> list[str]:
    try:
        return [item.decode() for item in items]
    except UnicodeDecodeError:
        raise InvalidInput(f"The input {quoted(name)} is not UTF-8 text.") from None


def check_input(name: str, datatype: str) -> None:
    if name not in ("text", "text_pair") or datatype != "BYTES":
        raise InvalidInput(
            f"The inputs are the BYTES tensors `text` and `text_pair`, not {quoted(name)} of {quoted(datatype)}."
        )


def task_request(
    task: str, inputs: list[Tensor], parameters: dict[str, Any], outputs: list[str]
) -> TaskRequest:
    """The request that the task's own route would get."""
    for tensor in inputs:
        if tensor.shape not in ([len(tensor.data)], [len(tensor.data), 1]):
            raise InvalidInput(
                f"`{tensor.name}` has {len(tensor.data)} texts, so its shape must be [{len(tensor.data)}]."
            )
    texts = {tensor.name: list(tensor.data) for tensor in inputs}
    if "text" not in texts or len(texts) < len(inputs):
        raise InvalidInput("Give the input `text` once, and `text_pair` at most once.")
    items: list[Any] = texts["text"]
    if "text_pair" in texts:
        if task not in _PAIRS:
            raise InvalidInput(f"{task} takes no `text_pair`.")
        if len(texts["text_pair"]) != len(items):
            raise InvalidInput("`text_pair` must have one text for each of `text`.")
        items = [
            dict(zip(_PAIRS[task], pair, strict=True)) for pair in zip(items, texts["text_pair"], strict=True)
        ]
    elif task in _PAIRS and task != "text-classification":
        raise InvalidInput(f"{task} needs the input `text_pair`.")
    known = ["result", *_OUTPUTS.get(task, ())]
    for name in outputs:
        if name not in known or outputs.count(name) > 1:
            raise InvalidInput(
                f"Ask for each output once, from {', '.join(known)}, and not for {quoted(name)}."
            )
    options = {name: value for name, value in parameters.items() if name != "task"}
    return TASKS[task].request.parse({"inputs": items, "parameters": options})


def output_tensors(task: str, request: TaskRequest, answer: Answer, names: list[str]) -> list[Tensor]:
    """Those that are named, or else all."""
    datatypes, tensors = {"result": "BYTES", **_OUTPUTS.get(task, {})}, []
    for name in names or datatypes:
        rows: list[list[Any]]
        match name:
            case "result":
                rows = [[orjson.dumps(result).decode()] for result in request.results(answer)]
            case "embedding":
                rows = answer.results
            case "text":
                rows = [[generation.text for generation in each] for each in answer.results]
            case _:
                rows = [[labels[0][name]] for labels in answer.results]
        data = [value for row in rows for value in row]
        shape = [len(rows), len(rows[0])]
        flat = name != "embedding" and math.prod(shape) == len(rows)
        tensors.append(Tensor(name, datatypes[name], shape[:1] if flat else shape, data))
    return tensors


def answered_by(answer: Answer) -> dict[str, str]:
    name, _, number = answer.model.partition("@")
    return {"model_name": name} | ({"model_version": number} if number else {})
