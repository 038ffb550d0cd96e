"""Runs a `Batch`: the backbone for all of it, then each row through its own head, then the sampler."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.engine.batch import Batch, StepOutput
from loramux.engine.lora.table import FlatAdapter
from loramux.engine.models.base import Base
from loramux.engine.models.readout import HeadCall, Readout
from loramux.engine.sampler import Sampler
from loramux.engine.sequence import NO_ADAPTER
from loramux.engine.transfer import Download

Lockstep = Callable[[Batch, Sequence[FlatAdapter | None]], AbstractContextManager[None]]


class RunningStep:
    """A step that the device may still be working on."""

    def __init__(self, download: Download, readout: Readout, adapters: list[FlatAdapter | None]) -> None:
        self._download, self._readout = download, readout
        self._adapters = adapters  # Kernels know only their addresses, so this keeps them from being freed.

    def wait(self) -> StepOutput:
        arrays = self._download.wait()
        reads = self._readout.tensors
        return StepOutput(self._readout.split(arrays[:reads]), arrays[reads:])


class ModelRunner:
    """`adapters` has the resident adapters, by slot. `lockstep` has a split base's other workers run each batch."""

    def __init__(
        self, base: Base, adapters: Mapping[int, FlatAdapter], lockstep: Lockstep | None = None
    ) -> None:
        self._base, self._adapters, self._lockstep = base, adapters, lockstep
        self._sampled = torch.empty(0)  # by the last step, on the device

    def run(self, batch: Batch) -> RunningStep:
        """Returns once the step is launched. If it raises, the next step still follows the one before."""
        base, inputs = self._base, self._base.backend.inputs
        adapters = [
            None if slot == NO_ADAPTER else self._adapters[slot] for slot in batch.adapter_slots.tolist()
        ]

        # Each part first adds its arrays to the inputs, so that one copy takes them all to the device.
        inputs.begin()
        forward = base.backbone.plan(batch, adapters)
        readout = Readout(batch, adapters, base.heads, base.backbone.context)
        samplers = []
        for group in batch.sampling:
            sequences = batch.query_starts.searchsorted(group.rows, "right") - 1
            owners = [adapters[sequence] for sequence in sequences.tolist()]
            head = HeadCall(base.heads[LANGUAGE_MODEL], group.rows, owners, base.backbone.context)
            samplers.append((head, Sampler(group, inputs)))
        kv_copies = None if batch.kv_copies is None else inputs.add(batch.kv_copies)
        inputs.send()

        with self._lockstep(batch, adapters) if self._lockstep else nullcontext():
            if kv_copies is not None:
                base.backbone.copy_kv(*kv_copies)
            hidden, attention = forward(self._previous_tokens(batch))
        reads = readout(hidden, attention)
        choices = [sampler(head(hidden), self._sampled) for head, sampler in samplers]
        step = RunningStep(Download([*reads, *choices], inputs.device), readout, adapters)
        self._sampled = _first_columns(choices)
        return step

    def _previous_tokens(self, batch: Batch) -> Tensor:
        """Only a split base's leader samples, so it shares those that the batch stands in for."""
        workers = self._base.backend.group
        if workers.size > 1 and (count := -int(batch.token_ids.min())) > 0:
            return workers.leaders(self._sampled, count)
        return self._sampled

    def recover(self) -> None:
        """After a step that failed."""
        self.release()
        if self._base.backend.on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def release(self) -> None:
        """Lets go of what is kept from one step to the next."""
        self._base.backbone.release()


def _first_columns(choices: list[Tensor]) -> Tensor:
    if len(choices) == 1:
        return choices[0][:, 0]
    return torch.cat([group[:, 0] for group in choices]) if choices else torch.empty(0)
