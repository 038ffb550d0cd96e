"""An engine in this process, with a folder standing in for the blob store. It needs no Ray."""

import contextlib
import itertools
import multiprocessing
import os
import queue
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from loramux import parameters
from loramux.engine.engine import Engine
from loramux.engine.parallel.channels import WorkerSpec
from loramux.engine.parallel.worker import run_worker
from loramux.engine_settings import EngineSettings
from loramux.jobs import Background, Delta, Done, Event, Failed, Job


def _seq2seq(
    truncation: bool = False,
    prefix: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    **generation: Any,
) -> parameters.Seq2SeqParameters:
    settings = parameters.GenerationParameters(**generation)
    return parameters.Seq2SeqParameters(settings, truncation, prefix, src_lang, tgt_lang)


PARAMETERS: dict[str, Callable[..., Any]] = {
    "fill-mask": parameters.FillMaskParameters,
    "text-classification": parameters.ClassificationParameters,
    "token-classification": parameters.TaggingParameters,
    "text-generation": parameters.GenerationParameters,
    "summarization": _seq2seq,
    "translation": _seq2seq,
    "question-answering": parameters.AnsweringParameters,
    "zero-shot-classification": parameters.ZeroShotParameters,
    "feature-extraction": parameters.EmbeddingParameters,
    "next-sentence-prediction": parameters.ClassificationParameters,
    "rerank": parameters.RerankParameters,
    "attention": parameters.AttentionParameters,
}
_numbers = itertools.count()


def _run_on_own_card(spec: WorkerSpec) -> None:
    """The leader has the first card that is visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if spec.settings.device == "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[spec.rank] if visible else str(spec.rank)
    run_worker(spec)


class Call:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.deltas: list[Delta] = []
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def emit(self, events: list[Event]) -> None:
        for event in events:
            self.events.put(event)

    def next_event(self) -> Event:
        event = self.events.get(timeout=600)
        if isinstance(event, Delta):
            self.deltas.append(event)
        return event

    def done(self) -> Done:
        while isinstance(event := self.next_event(), Delta):
            pass
        if isinstance(event, Failed):
            raise event.error
        return event

    def result(self) -> Any:
        return self.done().results[0]


class LocalEngine:
    def __init__(self, model: str | Path, **settings: Any) -> None:
        self.model = model
        self._folder = tempfile.TemporaryDirectory()
        self.fetched: list[str] = []
        self.workers: list[BaseProcess] = []
        self.engine = Engine(EngineSettings(model=str(model), **settings), self.fetch, self._start_worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()
        self._folder.cleanup()

    def _start_worker(self, spec: WorkerSpec) -> Callable[[], None]:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # So that only the first worker waits for torch's import.
        self.workers.append(context.Process(target=_run_on_own_card, args=(spec,), daemon=True))
        self.workers[-1].start()
        return self.workers[-1].join

    @contextlib.contextmanager
    def fetch(self, tenant: str, digest: str) -> Iterator[Path]:
        self.fetched.append(digest)
        yield self.stored(digest)

    def stored(self, digest: str) -> Path:
        return Path(self._folder.name) / digest

    def upload(self, folder: Path, task: str | None = None, labels: Sequence[str] | None = None) -> str:
        """Returns the digest, and leaves the trial load's report in `report`."""
        digest = f"digest-{next(_numbers)}"
        self.report = self.engine.admit(Path(folder), self.stored(digest), task, labels)
        return digest

    def start(
        self,
        task: str,
        *inputs: Any,
        digest: str | None = None,
        tenant: str = "a",
        weight: float = 1,
        timeout: float | None = None,
        stream: bool = False,
        background: Background | None = None,
        **options: Any,
    ) -> Call:
        settings = PARAMETERS[task](**options)
        job = Job(
            f"job-{next(_numbers)}", tenant, task, list(inputs), settings, digest, weight, timeout, stream
        )
        job.background = background
        call = Call(job)
        self.engine.submit(call.job, call.emit)
        return call

    def ask(self, task: str, item: Any, **options: Any) -> Any:
        return self.start(task, item, **options).result()
