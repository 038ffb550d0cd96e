"""The host's time for a decode step of 64 sequences on 64 adapters, with a runner that does nothing.

That is scheduling, building the batch, recording, turning tokens into text and handing over events. It needs no
network and no Ray: `python -m loadtests.host_step`.
"""

import queue
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from loadtests.cuda import checkpoints
from loadtests.cuda.shapes import Shape
from loadtests.local_engine import LocalEngine
from loramux.engine.batch import Batch, StepOutput
from loramux.jobs import Delta, Event, Failed, Job
from loramux.parameters import GenerationParameters
from loramux.serving.gc_tuning import collect_rarely

SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 64, 128, 512
AIM_SECONDS = 0.5e-3
SHAPE = Shape("llama", 64, 128, 1, 2, 1, 32_000, adapters=SEQUENCES)


class IdleRunner:
    """Answers with words as frequent as a text's are, by Zipf's law, and notes when each full decode step came."""

    def __init__(self) -> None:
        ids = np.random.default_rng(0).zipf(1.1, 1 << 20) % (SHAPE.vocabulary - 256)
        self._choices = np.stack([ids, -np.ones(len(ids))], axis=1).astype(np.float32)
        self.times: list[float] = []

    def run(self, batch: Batch) -> "IdleStep":
        if len(batch.token_ids) == len(batch.lengths) == SEQUENCES:
            self.times.append(time.perf_counter())
        lines = sum(len(group.rows) for group in batch.sampling)
        choices, self._choices = self._choices[:lines], self._choices[lines:]
        return IdleStep(StepOutput([], [choices] if lines else []))

    def release(self) -> None:
        pass


class IdleStep:
    def __init__(self, output: StepOutput) -> None:
        self._output = output

    def wait(self) -> StepOutput:
        return self._output


def measure() -> dict[str, float]:
    """Mean seconds a step, for answers that are streamed and for those that are not."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoints.save_once(SHAPE, folder, "cpu")
        with LocalEngine(folder, device="cpu", max_batch_tokens=8192) as engine:
            digests = [engine.upload(adapter) for adapter in checkpoints.adapter_folders(SHAPE, folder)]
            for digest in digests:  # so that all are resident
                engine.ask("text-generation", [5], digest=digest, max_new_tokens=1)
            collect_rarely()
            return {
                way: float(np.median([_one_wave(engine, digests, stream) for _ in range(5)]))
                for way, stream in (("whole", False), ("streamed", True))
            }


def _one_wave(engine: LocalEngine, digests: list[str], stream: bool) -> float:
    runner = engine.engine._steps._runner = IdleRunner()
    endings: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def emit(events: list[Event]) -> None:
        for event in events:
            if type(event) is not Delta:
                endings.put(event)

    parameters = GenerationParameters(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    planned = threading.Event()  # The loop waits for it, so that all the sequences begin together.
    engine.engine._post(planned.wait)
    for digest in digests:
        prompt = np.random.default_rng().integers(1000, size=PROMPT_TOKENS).tolist()
        engine.engine.submit(
            Job(digest, "a", "text-generation", [prompt], parameters, digest, stream=stream), emit
        )
    while engine.engine._inbox.qsize() < SEQUENCES:
        time.sleep(0.01)
    planned.set()
    for _ in digests:
        if isinstance(ending := endings.get(timeout=120), Failed):
            raise ending.error
    return float(np.diff(runner.times).mean())


if __name__ == "__main__":
    for way, seconds in measure().items():
        print(f"{way}: {seconds * 1e3:.2f} ms a step (aim: under {AIM_SECONDS * 1e3:g} ms)")
