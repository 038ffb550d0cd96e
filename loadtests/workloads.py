"""The requests of a case, the same for every system, and the checks on their answers."""

import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from loadtests import answers, arrivals, references
from loadtests.adapters import Classifiers, Writers
from loadtests.materials import LONG_TOKENS, Length, Materials, Question
from loadtests.merging import MERGED_ADAPTER
from loadtests.peft_models import load_tokenizer
from loadtests.stats import Run, Sample
from loadtests.systems.base import Classifier, Prompt, Protocol, System, Writer

ENCODED_REQUESTS = 8192  # a classification workload goes round these
PROMPT_TOKENS = 32
EDITED_TOKENS = 128  # of the passage; more than the answer has, so that it does not end
JUDGED_STREAMS = 4  # of each run; judging one costs a float32 forward pass


@dataclass(frozen=True, kw_only=True)
class Case:
    task: Literal["classify", "generate", "edit", "translate"] = "classify"
    adapters: int = 32
    popularity: arrivals.Popularity = "uniform"
    length: Length = "short"
    new_tokens: int = 64
    in_flight: int = 64
    rate: float | None = None  # Poisson arrivals a second, in place of a closed loop
    protocol: Protocol = "rest"


class Workload(ABC):
    def __init__(self, case: Case, merged: bool) -> None:
        self.case, self.merged = case, merged
        self.seeds = itertools.count()

    def answering(self, adapter: int) -> int:
        """The adapter whose answer is right for a request that names this one."""
        return MERGED_ADAPTER if self.merged else adapter

    @abstractmethod
    async def send(self, sample: Sample) -> None: ...

    @abstractmethod
    async def use_every_adapter(self) -> Run: ...

    @abstractmethod
    async def closed_loop(self, seconds: float) -> Run: ...

    @abstractmethod
    def judge(self) -> None:
        """Makes the checks that cost too much to make while the clock runs."""

    @abstractmethod
    def forget(self) -> None:
        """Drops the answers that wait for `judge`, so that it checks only those that count."""

    async def run(self, seconds: float, lead: float = 0.0) -> Run:
        """`lead` is `open_loop`'s."""
        if self.case.rate is None:
            return await self.closed_loop(seconds)
        times = arrivals.poisson_times(self.case.rate, seconds, next(self.seeds))
        return await arrivals.open_loop(self.send, times, lead)


Request = tuple[int, Question, Callable[[], Awaitable[str]]]  # the adapter, the text, and what sends them


class Classification(Workload):
    def __init__(
        self,
        case: Case,
        classifier: Classifier,
        family: Classifiers,
        materials: Materials,
        merged: bool = False,
    ) -> None:
        super().__init__(case, merged)
        self.classifier, self.family = classifier, family
        self.shortest = min(materials.questions(family, "short"), key=lambda question: question.tokens)
        adapters = arrivals.choose_adapters(ENCODED_REQUESTS, case.adapters, case.popularity, seed=0)
        questions = itertools.cycle(materials.questions(family, case.length))
        self.requests = itertools.cycle([self._encode(adapter, next(questions)) for adapter in adapters])

    async def send(self, sample: Sample) -> None:
        await self._ask(next(self.requests), sample)

    async def use_every_adapter(self) -> Run:
        # Least popular first, so that a cache ends up holding the popular ones.
        requests = [self._encode(adapter, self.shortest) for adapter in range(self.case.adapters)]
        return await arrivals.closed_loop(
            lambda sample: self._ask(requests.pop(), sample), 32, seconds=300, requests=len(requests)
        )

    async def closed_loop(self, seconds: float) -> Run:
        return await arrivals.closed_loop(self.send, self.case.in_flight, seconds)

    def judge(self) -> None:
        """Every label was checked as it came."""

    def forget(self) -> None:
        """None waits."""

    def _encode(self, adapter: int, question: Question) -> Request:
        return self.answering(adapter), question, self.classifier(adapter, question.text)

    async def _ask(self, request: Request, sample: Sample) -> None:
        adapter, question, call = request
        sample.prompt_tokens = question.tokens
        label = await call()
        if self.family.original_rows(adapter).get(label) not in question.plausible_rows:
            sample.outcome = "wrong"
            sample.error = f"{self.family.name(adapter)} gave {label} for {question.text[:80]!r}."


class Generation(Workload):
    def __init__(
        self, case: Case, writer: Writer, family: Writers, materials: Materials, merged: bool = False
    ) -> None:
        super().__init__(case, merged)
        self.writer, self.family, self.materials = writer, family, materials
        self.tokenizer = load_tokenizer(family.model)
        # Each case has prompts of its own, so that no prefix cache is helped by an earlier one.
        self.generator = np.random.default_rng(zlib.crc32(repr(replace(case, rate=None)).encode()))
        self.adapters = itertools.cycle(range(case.adapters))
        self.unjudged: list[tuple[Sample, Prompt, list[int]]] = []

    async def send(self, sample: Sample) -> None:
        sizes = {
            "short": EDITED_TOKENS if self.case.task == "edit" else PROMPT_TOKENS,
            "tenfold": 10 * PROMPT_TOKENS,
        }
        size = sizes.get(self.case.length) or int(self.generator.integers(*LONG_TOKENS))
        await self._write(sample, size, self.case.new_tokens)

    async def use_every_adapter(self) -> Run:
        count = self.case.adapters
        run = await arrivals.closed_loop(lambda sample: self._write(sample, 8, 4), count, 300, requests=count)
        self.forget()  # too short for a mean to say anything
        return run

    async def closed_loop(self, seconds: float) -> Run:
        return await arrivals.waves(self.send, self.case.in_flight, seconds)

    def judge(self) -> None:
        for sample, prompt, tokens in self.unjudged:
            sample.repeated_tokens = answers.repeated_tokens(prompt.tokens, tokens)
        for index in np.random.default_rng(next(self.seeds)).permutation(len(self.unjudged))[:JUDGED_STREAMS]:
            sample, prompt, tokens = self.unjudged[index]
            adapter = self.family.folder(self.answering(prompt.adapter))
            regret = answers.mean_regret(
                references.continuation_logits(self.family, adapter, prompt.tokens, tokens), tokens
            )
            if regret > answers.MOST_MEAN_REGRET:
                sample.outcome = "wrong"
                sample.error = f"{adapter.name} strayed {regret:.2f} nats a token from the reference."
        self.forget()

    def forget(self) -> None:
        self.unjudged.clear()

    async def _write(self, sample: Sample, prompt_tokens: int, new_tokens: int) -> None:
        text = self.family.prompt(self.materials.passage(prompt_tokens, self.generator), self.tokenizer)
        prompt = Prompt(next(self.adapters), text, self.tokenizer(text).input_ids, new_tokens)
        sample.prompt_tokens = len(prompt.tokens)
        stream = await self.writer(prompt)
        sample.token_times = [time for time, _ in stream]
        if len(stream) == new_tokens:
            self.unjudged.append((sample, prompt, [token for _, token in stream]))
        else:
            sample.outcome, sample.error = "wrong", f"{len(stream)} tokens came, not {new_tokens}."


async def prepare(system: System, case: Case, materials: Materials, family: Any = None) -> Workload:
    if case.task != "classify":
        families = {
            "generate": materials.writers,
            "edit": materials.editors,
            "translate": materials.translators,
        }
        writers = family or families[case.task]
        return Generation(
            case, await system.writer(writers, case.adapters), writers, materials, system.merged
        )
    family = family or materials.classifiers
    return Classification(
        case, await system.classifier(family, case.adapters, case.protocol), family, materials, system.merged
    )
