"""A worker other than the leader: it loads its shard, and then runs the batches that it is sent."""

import logging
import os
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import torch

from loramux.engine import resources, sizing
from loramux.engine.backend import choose_device
from loramux.engine.lora.table import AdapterSpec, FlatAdapter
from loramux.engine.model_runner import ModelRunner, RunningStep
from loramux.engine.models.base import Base, load_base
from loramux.engine.models.checkpoint import locate
from loramux.engine.parallel.channels import WorkerSpec
from loramux.engine.parallel.group import join_group
from loramux.engine.transfer import SideStream
from loramux.errors import StartupError

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


def run_worker(spec: WorkerSpec) -> NoReturn:
    """Ends the process when the leader goes, or when anything fails."""
    steps, calls, worker = spec.connect(), spec.connect(), Worker()
    threading.Thread(target=worker.answer, args=(calls,), daemon=True).start()
    try:
        steps.send(worker.load(spec))
        worker.follow(steps)
    except EOFError:
        pass
    except Exception as error:
        if not isinstance(error, StartupError):
            logger.exception("A worker failed.")
        steps.send(str(error) if isinstance(error, StartupError) else f"It raised {type(error).__name__}.")
    finally:
        os._exit(0)  # The process group's own shutdown would wait for the others.


class Worker:
    _base: Base

    def __init__(self) -> None:
        self._adapters: dict[int, FlatAdapter] = {}  # by key

    @torch.no_grad()
    def load(self, spec: WorkerSpec) -> int:
        settings = spec.settings
        resources.compute_with(resources.worker_threads(settings))
        group = join_group(spec.folder, spec.rank, settings.tensor_parallel, choose_device(settings.device))
        self._base = load_base(locate(settings.model, settings.revision), settings, group)
        sizing.make_ready(self._base, settings)
        self._stream = SideStream(self._base.backend.device)
        return self._base.backbone.split_bytes

    @torch.inference_mode()
    def follow(self, steps: Connection) -> NoReturn:
        by_slot: dict[int, FlatAdapter] = {}
        runner = ModelRunner(self._base, by_slot)
        earlier: RunningStep | None = None  # It holds its adapters until the device has finished with them.
        while True:
            running = None
            if earlier is None or steps.poll(_IDLE_SECONDS):
                batch, keys = steps.recv()
                by_slot.update({slot: self._adapters[key] for slot, key in keys.items()})
                running = runner.run(batch)
                by_slot.clear()
            if earlier:
                earlier.wait()
            earlier = running

    def answer(self, calls: Connection) -> NoReturn:
        """On a thread of its own, so it sees the leader go even while a collective hangs."""
        resources.compute_with(1)
        try:
            while True:
                calls.send(self._call(*calls.recv()))
        finally:
            os._exit(0)

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            return error.with_traceback(None)

    def keep(self, key: int, spec: AdapterSpec, buffer: np.ndarray) -> None:
        with self._stream.current():
            on_device = torch.from_numpy(buffer).to(self._base.backend.device, copy=True)
        self._adapters[key] = FlatAdapter(spec, on_device)

    def drop(self, key: int) -> None:
        self._adapters.pop(key, None)

    def read(self, layer: str, role: str) -> np.ndarray:
        with self._stream.current():
            return self._base.blueprint.backbone[layer].read(role).numpy()
