"""PEFT inside the load generator, with mixed batches by `adapter_names`. It pays for no network."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch

from loadtests.adapters import AdapterFamily, Classifiers, Writers
from loadtests.peft_models import label_probabilities, load_base, load_tokenizer, with_adapters
from loadtests.systems.base import Classifier, Prompt, Protocol, System, Writer

BATCH = 32

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class Batcher(Generic[Request, Answer]):
    """Runs whatever is waiting, a batch at a time, with no timer. It blocks the loop while it computes."""

    def __init__(
        self,
        answer: Callable[[list[Request]], list[Answer]],
        length: Callable[[Request], int] | None,
        size: int | None = BATCH,
    ) -> None:
        self.answer = answer
        self.size = size  # of a batch; None for all that are waiting
        self.length = length  # if given, waiting requests are sorted by it, so that batches need less padding
        self.waiting: list[tuple[Request, asyncio.Future[Answer]]] = []
        self.worker: asyncio.Task[None] | None = None

    def submit(self, request: Request) -> asyncio.Future[Answer]:
        future = asyncio.get_running_loop().create_future()
        self.waiting.append((request, future))
        if self.worker is None or self.worker.done():
            self.worker = asyncio.create_task(self._work())
        return future

    async def _work(self) -> None:
        while self.waiting:
            taken, self.waiting = self.waiting, []
            if length := self.length:
                taken.sort(key=lambda item: length(item[0]))
            size = self.size or len(taken)
            for start in range(0, len(taken), size):
                if batch := [item for item in taken[start : start + size] if not item[1].cancelled()]:
                    self._run(batch)
                for _ in range(3):  # turns of the loop for callers to take their answers and send again
                    await asyncio.sleep(0)

    def _run(self, batch: list[tuple[Request, asyncio.Future[Answer]]]) -> None:
        try:
            answers = self.answer([request for request, _ in batch])
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)


class TokenClock:
    """A transformers streamer that notes when each step ends. Its first call carries the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        del self.times[0]


def routing(family: AdapterFamily, loaded: int, chosen: list[int]) -> dict[str, Any]:
    """A lone adapter is simply left active, which spares PEFT its hooks."""
    return {"adapter_names": [family.name(index) for index in chosen]} if loaded > 1 else {}


class Peft(System):
    def __init__(self, name: str, dtype: torch.dtype, sort_by_length: bool) -> None:
        self.name, self.dtype, self.sort_by_length = name, dtype, sort_by_length
        self.models: dict[tuple[str, int], Any] = {}

    def _model(self, base: Any, family: AdapterFamily, adapters: int) -> Any:
        """Holds no more adapters than the load uses, because each slows every call."""
        key = (family.prefix, adapters)
        if key not in self.models:
            self.models[key] = with_adapters(base, [family.folder(index) for index in range(adapters)])
        return self.models[key]

    async def classifier(self, family: Classifiers, adapters: int, protocol: Protocol) -> Classifier:
        base = load_base(family.model, "SequenceClassification", self.dtype, tuple(family.labels))
        model, tokenizer = self._model(base, family, adapters), load_tokenizer(family.model)

        def classify(batch: list[tuple[int, str]]) -> list[str]:
            names = routing(family, adapters, [adapter for adapter, _ in batch])
            scores = label_probabilities(model, tokenizer, [text for _, text in batch], **names)
            return [family.labels[row] for row in scores.argmax(-1).tolist()]

        batcher = Batcher(classify, (lambda request: len(request[1])) if self.sort_by_length else None)
        return lambda adapter, text: partial(batcher.submit, (adapter, text))

    async def writer(self, family: Writers, adapters: int) -> Writer:
        model = self._model(load_base(family.model, family.head, self.dtype), family, adapters)
        tokenizer = load_tokenizer(family.model)
        side = "right" if model.config.is_encoder_decoder else "left"

        @torch.inference_mode()
        def generate(batch: list[Prompt], **names: Any) -> list[list[tuple[float, int]]]:
            inputs = tokenizer.pad(
                {"input_ids": [p.tokens for p in batch]}, padding_side=side, return_tensors="pt"
            )
            new_tokens = max(prompt.new_tokens for prompt in batch)
            clock = TokenClock()
            output = model.generate(
                **inputs,
                max_new_tokens=new_tokens,
                do_sample=False,
                eos_token_id=None,
                pad_token_id=tokenizer.pad_token_id,
                streamer=clock,
                **names,
            )
            return [list(zip(clock.times, row, strict=True)) for row in output[:, -new_tokens:].tolist()]

        def mixed(batch: list[Prompt]) -> list[list[tuple[float, int]]]:
            return generate(batch, **routing(family, adapters, [prompt.adapter for prompt in batch]))

        def on_one_adapter(batch: list[Prompt]) -> list[list[tuple[float, int]]]:
            model.set_adapter(family.name(batch[0].adapter))
            return generate(batch)

        if not model.config.is_encoder_decoder:
            return Batcher(mixed, None).submit
        batchers = [Batcher(on_one_adapter, None) for _ in range(adapters)]
        return lambda prompt: batchers[prompt.adapter].submit(prompt)
