"""An engine in the test's own process, with a folder standing in for the blob store."""

import contextlib
import itertools
import queue
import tempfile
import time
from pathlib import Path

from loramux import parameters
from loramux.engine.core import Engine
from loramux.engine.settings import EngineSettings
from loramux.jobs import Delta, Failed, Job


def _rewriting(truncation=False, prefix=None, src_lang=None, tgt_lang=None, **generation):
    settings = parameters.GenerationParameters(**generation)
    return parameters.RewritingParameters(settings, truncation, prefix, src_lang, tgt_lang)


PARAMETERS = {
    "fill-mask": parameters.FillMaskParameters,
    "text-classification": parameters.ClassificationParameters,
    "token-classification": parameters.TaggingParameters,
    "text-generation": parameters.GenerationParameters,
    "summarization": _rewriting,
    "translation": _rewriting,
    "question-answering": parameters.AnsweringParameters,
    "zero-shot-classification": parameters.ZeroShotParameters,
    "feature-extraction": parameters.EmbeddingParameters,
    "next-sentence-prediction": parameters.ClassificationParameters,
    "attention": parameters.AttentionParameters,
}
_numbers = itertools.count()


class Call:
    def __init__(self, job):
        self.job, self.deltas, self.events = job, [], queue.SimpleQueue()

    def emit(self, events):
        for event in events:
            self.events.put(event)

    def next_event(self):
        event = self.events.get(timeout=120)
        if isinstance(event, Delta):
            self.deltas.append(event)
        return event

    def done(self):
        while isinstance(event := self.next_event(), Delta):
            pass
        if isinstance(event, Failed):
            raise event.error
        return event

    def result(self):
        return self.done().results[0]


class LocalEngine:
    def __init__(self, model, **settings):
        self.model = model
        self._folder = tempfile.TemporaryDirectory()
        self.fetched = []
        self.engine = Engine(
            EngineSettings(model=str(model), **({"quantization": "none", "threads": 1} | settings)),
            self.fetch,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.engine.close()
        self._folder.cleanup()

    @contextlib.contextmanager
    def fetch(self, tenant, digest):
        self.fetched.append(digest)
        yield self.stored(digest)

    def stored(self, digest):
        return Path(self._folder.name) / digest

    def upload(self, folder, task=None, labels=None):
        """Returns the digest, and leaves the trial load's report in `report`."""
        digest = f"digest-{next(_numbers)}"
        self.report = self.engine.admit(Path(folder), self.stored(digest), task, labels)
        return digest

    def start(self, task, *inputs, digest=None, tenant="a", weight=1, timeout=None, stream=False, **options):
        job = Job(
            f"job-{next(_numbers)}",
            tenant,
            task,
            list(inputs),
            PARAMETERS[task](**options),
            digest,
            weight,
            timeout,
            stream,
        )
        call = Call(job)
        self.engine.submit(job, call.emit)
        return call

    def ask(self, task, item, **options):
        return self.start(task, item, **options).result()

    @contextlib.contextmanager
    def paused(self):
        """Jobs started meanwhile are all planned before the next step, so they share it."""
        known = set(self.engine._requests)
        gate, entered = queue.SimpleQueue(), queue.SimpleQueue()
        self.engine._post(lambda: (entered.put(None), gate.get(timeout=120)))
        entered.get(timeout=120)
        try:
            yield
            limit = time.monotonic() + 60
            while time.monotonic() < limit and self.engine._inbox.qsize() < len(
                self.engine._requests.keys() - known
            ):
                time.sleep(0.005)
        finally:
            gate.put(None)
