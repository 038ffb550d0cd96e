"""Sends any number of inputs to a model: in order, in constant memory, and with retries."""

import random
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from loramux.cli import tasks, terminal
from loramux.cli.client import Client, RequestFailed
from loramux.errors import Cancelled

T = TypeVar("T")

_BATCH_CHARACTERS = 200_000
_INPUT_REFUSED = (400, 413)
_WORTH_RETRYING = (429, 502, 503, 504)
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 10


@dataclass(slots=True)
class Job(Generic[T]):
    """One input, and then its result or why it has none."""

    source: T
    input: Any = None  # a list is a conversation; a tuple is several inputs, whose results come as a list
    result: Any = None
    problem: str | None = None
    seconds: float = 0  # that its request took


class Sender:
    def __init__(
        self,
        client: Client,
        task: tasks.TaskName,
        model: str,
        parameters: tasks.Parameters,
        retry_seconds: float,
        pins: bool = True,
    ) -> None:
        """With `pins`, the version that answers first is asked from then on, so that it answers all."""
        self.model = model  # becomes the version that last answered
        self.versions: set[str] = set()  # all that have answered
        self._asked, self._pins = model, pins
        self._client, self._task, self._parameters = client, task, parameters
        self._retry_seconds = retry_seconds
        self._has_answered = False
        self._stopped = threading.Event()

    def send(self, jobs: Iterable[Job[T]], batch_size: int, concurrency: int) -> Iterator[Job[T]]:
        """The jobs, finished. An input that the server refuses fails alone."""
        running: deque[Future[list[Job[T]]]] = deque()
        pool = ThreadPoolExecutor(concurrency)
        try:
            for batch in _batches(jobs, batch_size):
                if not self._has_answered:
                    yield from self._finish(batch)
                    continue
                running.append(pool.submit(self._finish, batch))
                if len(running) >= 2 * concurrency:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            self._stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _finish(self, batch: list[Job[T]]) -> list[Job[T]]:
        jobs = [job for job in batch if job.problem is None]
        if not jobs:
            return batch
        try:
            results, seconds = self._ask([job.input for job in jobs])
        except RequestFailed as failure:
            if failure.status not in _INPUT_REFUSED:
                raise
            if not self._has_answered:  # a wrong task or parameter would fail every row, so it ends the run
                self._ask([self._harmless_input(jobs[0].input)])
            if len(jobs) == 1:
                jobs[0].problem = str(failure)
            else:
                self._finish(jobs[: len(jobs) // 2])
                self._finish(jobs[len(jobs) // 2 :])
            return batch
        for job, result in zip(jobs, results, strict=True):
            job.result, job.seconds = result, seconds
        return batch

    def _harmless_input(self, like: Any) -> Any:
        if isinstance(like, list):
            return [{"role": "user", "content": "a"}]
        if isinstance(like, dict):
            return dict.fromkeys(like, "a")
        return "a [MASK]" if self._task == "fill-mask" else "a"

    def _ask(self, inputs: list[Any]) -> tuple[list[Any], float]:
        if isinstance(inputs[0], list):
            (messages,) = inputs
            answer, seconds = self._post(*tasks.chat_request(self._asked, messages, self._parameters))
            return [tasks.chat_result(answer)], seconds
        if isinstance(inputs[0], tuple):
            (together,) = inputs
            results, seconds = self._ask(list(together))
            return [results], seconds
        return self._post(*tasks.request(self._task, self._asked, inputs, self._parameters))

    def _post(self, path: str, body: Any) -> tuple[Any, float]:
        give_up_at, wait = None, _FIRST_WAIT_SECONDS
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                answer, response = self._client.exchange("POST", path, body)
            except RequestFailed as failure:
                # A server that was never reached is more likely a wrong address than a restart.
                passing = failure.status in _WORTH_RETRYING or (failure.status is None and self._has_answered)
                give_up_at = give_up_at or time.monotonic() + self._retry_seconds
                if not passing or self._stopped.is_set() or time.monotonic() >= give_up_at:
                    raise
                if wait == _FIRST_WAIT_SECONDS and failure.status != 429:
                    terminal.notice(f"Trying again for {self._retry_seconds:g} s: {failure}")
                self._stopped.wait(max(failure.retry_after, wait) * random.uniform(1, 1.5))
                wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
            else:
                self.model = version = response.headers.get("x-loramux-model", self._asked)
                self.versions.add(version)
                if self._pins:
                    self._asked = version
                self._has_answered = True
                return answer, time.monotonic() - began
        raise Cancelled("Stopped.")


def _batches(jobs: Iterable[Job[T]], size: int) -> Iterator[list[Job[T]]]:
    batch: list[Job[T]] = []
    characters = 0
    for job in jobs:
        batch.append(job)
        characters += len(str(job.input))
        # The chat route takes one conversation at a time, and a tuple is a request by itself.
        if len(batch) == size or characters > _BATCH_CHARACTERS or isinstance(job.input, list | tuple):
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
