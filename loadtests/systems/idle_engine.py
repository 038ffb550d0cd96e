"""An engine that answers every classification at once, so that only the gateway and transport cost CPU."""

import queue
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from loramux.engine_settings import EngineSettings
from loramux.jobs import AdapterReport, BaseInfo, Done, EngineStats, Event, Job

LABEL = "idle"
TASKS = ("text-classification",)

Emit = Callable[[list[Event]], None]


class IdleEngine:
    """Like the real one, it answers from a thread of its own, and all that is waiting together."""

    def __init__(self, settings: EngineSettings, fetch: object, start_worker: object) -> None:
        self.info = BaseInfo(settings.model, "idle", "none", "cpu", TASKS, window=512, weight_bytes=0)
        self._jobs: queue.SimpleQueue[tuple[Job, Emit]] = queue.SimpleQueue()
        threading.Thread(target=self._answer, daemon=True).start()

    def submit(self, job: Job, emit: Emit) -> None:
        self._jobs.put((job, emit))

    def admit(
        self, source: Path, destination: Path, task: str | None, labels: list[str] | None
    ) -> AdapterReport:
        shutil.copytree(source, destination, dirs_exist_ok=True)
        return AdapterReport("LORA", TASKS, (LABEL,), ())

    def take_stats(self) -> EngineStats:
        return EngineStats()

    def cancel(self, job_id: str) -> None: ...

    def forget(self, tenant_id: str, digest: str | None) -> None: ...

    def check_health(self) -> None: ...

    def close(self) -> None: ...

    def _answer(self) -> None:
        while True:
            waiting = [self._jobs.get()]
            waiting += [self._jobs.get() for _ in range(self._jobs.qsize())]
            events: dict[Emit, list[Event]] = {}
            for job, emit in waiting:
                results = [[{"label": LABEL, "score": 1.0}] for _ in job.inputs]
                events.setdefault(emit, []).append(Done(job.id, results, len(results), 0, 0.0, 0.0))
            for emit, batch in events.items():
                emit(batch)
