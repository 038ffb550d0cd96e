"""An engine with no model, for testing what surrounds engines without waiting for torch.

An adapter is a word, and classifying gives that word as the label, so a wrong answer is plain to see. A text
such as "sleep 0.5" takes that long. Generating gives the word over and over, a token each step.

A few words behave otherwise. "echo" gives the text as the label, and "echo but a b" does so for all but the texts
"a" and "b". A word that starts with "broken" fails every request, and one that starts with "slow" takes 0.1 s.
"""

import contextlib
import json
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loramux.engine_settings import EngineSettings
from loramux.errors import Cancelled, InvalidAdapter, InvalidInput, LoramuxError, StartupError
from loramux.jobs import (
    AdapterReport,
    BaseInfo,
    Delta,
    Done,
    EngineStats,
    Event,
    Failed,
    Generation,
    Job,
    Token,
)

ENGINE = f"{__name__}:ToyEngine"
STEP_SECONDS = 0.005

_WEIGHTS = "adapter_model.safetensors"


def write_adapter(folder: Path, word: str, padding: int = 0, trained_on: str | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    base = {"base_model_name_or_path": trained_on} if trained_on else {}
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | base))
    (folder / _WEIGHTS).write_text(word + " " * padding)
    return folder


@dataclass
class _Running:
    job: Job
    emit: Callable[[list[Event]], None]
    due: float
    word: str | None = None
    tokens: list[Token] = field(default_factory=list)
    cancelled: bool = False


class ToyEngine:
    def __init__(self, settings: EngineSettings, fetch: Callable[..., Any], start_worker: Any = None) -> None:
        if settings.model.endswith("too-big"):
            raise StartupError("too-big needs 900 GiB, and 1 GiB is free.")
        tasks = ("text-classification", "text-generation")
        self.info = BaseInfo(
            settings.model, f"weights-of-{Path(settings.model).name}", "none", "cpu", tasks, 4096, 0
        )
        self.running: dict[str, _Running] = {}
        self.resident: dict[tuple[str, str], str] = {}
        self.seen: list[Job] = []
        self.stalled = False
        self._fetch = fetch
        self._batches: list[float] = []
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._thread.start()

    def submit(self, job: Job, emit: Callable[[list[Event]], None]) -> None:
        text = str(job.inputs[0])
        self.stalled |= text == "stall"
        delay = float(text.split()[1]) if text.startswith("sleep ") else 0
        self.seen.append(job)
        self.running[job.id] = _Running(job, emit, time.monotonic() + delay)
        self._wake.set()

    def cancel(self, job_id: str) -> None:
        with contextlib.suppress(KeyError):
            self.running[job_id].cancelled = True

    def admit(
        self, source: Path, destination: Path, task: str | None, labels: list[str] | None
    ) -> AdapterReport:
        weights = (source / _WEIGHTS).read_text()
        if weights.startswith("bad"):
            raise InvalidAdapter("The weights hold NaN.")
        shutil.copytree(source, destination, dirs_exist_ok=True)
        return AdapterReport("LORA", (task,) if task else self.info.tasks, tuple(labels or ()), ())

    def blend(self, sources: Mapping[str, tuple[Path, float]], destination: Path) -> list[str]:
        words = (f"{weight:g}*{(folder / _WEIGHTS).read_text()}" for folder, weight in sources.values())
        write_adapter(destination, "+".join(words))
        return []

    def forget(self, tenant_id: str, digest: str | None) -> None:
        for key in list(self.resident):
            if key[0] == tenant_id and digest in (None, key[1]):
                del self.resident[key]

    def take_stats(self) -> EngineStats:
        batches, self._batches = self._batches, []
        return EngineStats(0, len(self.running), 0, len(self.resident), 0, {"batch_requests": batches})

    def check_health(self) -> None:
        if self.stalled or not self._thread.is_alive():
            raise RuntimeError("The step loop has stalled.")

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _loop(self) -> None:
        while not self._closed:
            self._wake.wait(STEP_SECONDS if self.running else None)
            self._wake.clear()
            events = defaultdict(list)
            for each in [] if self.stalled else list(self.running.values()):
                try:
                    events[each.emit] += self._step(each)
                except LoramuxError as error:
                    events[each.emit].append(Failed(each.job.id, error, generated_tokens=len(each.tokens)))
            for emit, own in events.items():
                for event in own:
                    if not isinstance(event, Delta):
                        del self.running[event.job]
                    if isinstance(event, Done):
                        self._batches.append(1)
                if own:
                    emit(own)

    def _step(self, each: _Running) -> list[Event]:
        job = each.job
        if each.cancelled:
            raise Cancelled
        if job.inputs[0] == "":
            raise InvalidInput("Input 0 is empty.")
        word = each.word = each.word or self._load(job)
        if word.startswith("broken"):
            raise LoramuxError("The model failed on this input.")
        if time.monotonic() < each.due + 0.1 * word.startswith("slow"):
            return []
        if job.task != "text-generation":
            labels = [
                text if word.startswith("echo") and text not in word.split() else word for text in job.inputs
            ]
            pid = {"label": f"pid {os.getpid()}", "score": 0.0}
            results = [[{"label": label, "score": 1.0}, pid] for label in labels]
            return [Done(job.id, results, 3, 0, 0.0, 0.0, step_seconds=STEP_SECONDS)]

        each.due = time.monotonic() + STEP_SECONDS
        each.tokens.append(Token(len(each.tokens), f"{word}{len(each.tokens)} ", 0.0))
        whole = None
        if len(each.tokens) == job.parameters.max_new_tokens:
            whole = Generation("".join(token.text for token in each.tokens), "length", each.tokens, 3, None)
        events: list[Event] = [Delta(job.id, 0, each.tokens[-1], whole)] if job.stream else []
        return [*events, Done(job.id, [[whole]], 3, len(each.tokens), 0.0, 0.0)] if whole else events

    def _load(self, job: Job) -> str:
        if job.digest is None:
            return "base"
        word = self.resident.get((job.tenant, job.digest))
        if word is None:
            with self._fetch(job.tenant, job.digest) as folder:
                word = self.resident[job.tenant, job.digest] = (folder / _WEIGHTS).read_text().strip()
        return word
