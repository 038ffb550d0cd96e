"""The other workers as the leader sees them: it starts them, and sends them steps and their shards of adapters."""

import contextlib
import dataclasses
import functools
import itertools
import queue
import secrets
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loramux.adapters.adapter import Traits
from loramux.adapters.blueprint import Layer
from loramux.engine.backend import choose_device
from loramux.engine.batch import Batch
from loramux.engine.lora.table import FlatAdapter
from loramux.engine.models.base import Base
from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine.models.layers import Linear
from loramux.engine.models.pretrained import load_config
from loramux.engine.parallel.channels import StartWorker, WorkerSpec
from loramux.engine.parallel.group import Group, WorkerLost, join_group, leave_group
from loramux.engine.parallel.shards import GatheringMatrix, check_divisible
from loramux.engine.transfer import SideStream
from loramux.engine_settings import EngineSettings
from loramux.errors import Unavailable


class Workers:
    def __init__(
        self, settings: EngineSettings, start_worker: StartWorker, on_lost: Callable[[str], None]
    ) -> None:
        """`on_lost` is called with the reason, on any thread, when a worker has ended."""
        self._settings, self._start_worker, self._on_lost = settings, start_worker, on_lost
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._steps: list[Connection] = []
        self._calls: list[Connection] = []
        self._loaded: list[Future[int]] = []
        self._calling = threading.Lock()
        self._keys: weakref.WeakKeyDictionary[FlatAdapter, int] = weakref.WeakKeyDictionary()
        self._new_keys = itertools.count()
        self._dropped: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # A finalizer must take no lock.
        self._closed = False

    def start(self, checkpoint: Checkpoint) -> Group:
        """Blocks until every worker has joined. They then load their shards, in step with the leader."""
        size, folder, key = self._settings.tensor_parallel, Path(self._folder.name), secrets.token_bytes(32)
        check_divisible(load_config(checkpoint, self._settings.model), size, self._settings.model)
        device = choose_device(self._settings.device)
        with contextlib.ExitStack() as stack:
            listeners = []
            for rank in range(1, size):
                address = (
                    f"\0loramux-{secrets.token_hex(16)}"  # A folder's path may be too long for a socket.
                )
                listeners.append(stack.enter_context(Listener(address, "AF_UNIX", authkey=key)))
                until_ended = self._start_worker(WorkerSpec(rank, self._settings, folder, address, key))
                _in_background(self._watch_start, rank, until_ended)
            for rank, listener in enumerate(listeners, 1):
                self._steps.append(listener.accept())
                self._calls.append(listener.accept())
                self._loaded.append(Future())
                _in_background(self._watch, rank)
        _in_background(self._send_drops)
        return join_group(folder, 0, size, device)

    def finish_loading(self, base: Base) -> tuple[int, ...]:
        """Returns the bytes of each worker's shards, once all have loaded.

        The base's blueprint then has whole layers, as adapters know them. Reading one collects its shards.
        """
        layers = dict(base.blueprint.backbone)
        for name, module in base.backbone.layers.items():
            if isinstance(module, Linear) and module.split:
                outputs, inputs = module.whole_shape
                shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
                layers[name] = dataclasses.replace(
                    layers[name],
                    shapes={role: shapes[role] for role in layers[name].shapes},
                    read=functools.partial(self._read, name, layers[name], module),
                )
        base.blueprint = dataclasses.replace(base.blueprint, backbone=layers)
        return base.backbone.split_bytes, *(loaded.result() for loaded in self._loaded)

    def distribute(self, shards: FlatAdapter, device: torch.device) -> FlatAdapter:
        """`shards` has every worker's buffer, end to end. The others keep theirs as long as the result lives."""
        own, *others = shards.buffer.chunk(self._settings.tensor_parallel)
        adapter, key = FlatAdapter(shards.spec, own.to(device, copy=True)), next(self._new_keys)
        self._keys[adapter] = key
        weakref.finalize(adapter, self._dropped.put, key)
        traits = shards.spec.traits
        spec = dataclasses.replace(
            shards.spec, traits=Traits(prompt_tokens=traits.prompt_tokens, prefix_tokens=traits.prefix_tokens)
        )
        self._call("keep", [(key, spec, buffer.numpy()) for buffer in others])
        return adapter

    @contextlib.contextmanager
    def running(self, batch: Batch, adapters: Sequence[FlatAdapter | None]) -> Iterator[None]:
        """The others run the batch's backbone, and the block must do so too."""
        by_slot = zip(batch.adapter_slots.tolist(), adapters, strict=True)
        keys = {slot: self._keys[adapter] for slot, adapter in by_slot if adapter}
        try:
            for steps in self._steps:
                steps.send((dataclasses.replace(batch, reads=[], sampling=[]), keys))
            yield
        except Exception as error:
            raise WorkerLost from error

    def close(self, step_thread: threading.Thread) -> None:
        """The workers end when they see their sockets shut."""
        self._closed = True
        self._dropped.put(None)
        for connection in (*self._calls, *self._steps):
            # Closing would not wake a thread that is reading it.
            with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        step_thread.join(timeout=1)
        if not step_thread.is_alive():  # Otherwise it hangs in a collective, and goes with the process.
            leave_group()
        self._folder.cleanup()

    def _read(self, name: str, own: Layer, module: Linear, role: str) -> Tensor:
        assert module.split
        others = self._call("read", [(name, role)] * len(self._calls))
        whole = module.split.join([own.read(role), *map(torch.from_numpy, others)])
        if role == "weight" and isinstance(module.matrix, GatheringMatrix):
            return whole[:, module.matrix.order.cpu().argsort()]
        return whole

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        try:
            with self._calling:
                for calls, own in zip(self._calls, arguments, strict=True):
                    calls.send((method, own))
                answers = [calls.recv() for calls in self._calls]
        except (OSError, EOFError):
            raise Unavailable("One of the base's workers has stopped. Try again shortly.") from None
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def _send_drops(self) -> None:
        with contextlib.suppress(Unavailable):
            while (key := self._dropped.get()) is not None:
                self._call("drop", [(key,)] * len(self._calls))

    def _watch_start(self, rank: int, until_ended: Callable[[], object]) -> None:
        until_ended()
        if len(self._steps) < rank:
            self._lose(rank, "It could not start.")

    def _watch(self, rank: int) -> None:
        try:
            while not isinstance(message := self._steps[rank - 1].recv(), str):
                self._loaded[rank - 1].set_result(message)
        except (OSError, EOFError):
            message = "Its process ended. The machine may be out of memory."
        self._lose(rank, message)
        if not self._loaded[rank - 1].done():
            self._loaded[rank - 1].set_exception(WorkerLost())

    def _lose(self, rank: int, reason: str) -> None:
        if not self._closed:
            self._on_lost(f"Worker {rank + 1} of {self._settings.tensor_parallel} has stopped. {reason}")


class SplitStream(SideStream):
    """Brings each shard of an adapter to its worker's device."""

    def __init__(self, device: torch.device, workers: Workers) -> None:
        super().__init__(device)
        self._workers, self.copies = workers, True

    def upload(self, adapter: FlatAdapter) -> FlatAdapter:
        with self.current():
            return self._workers.distribute(adapter, self._device)


def _in_background(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, name="loramux-workers", daemon=True).start()
