"""What a CUDA graph does, on the CPU: it records operations with their arguments, and replays them on the same memory.

A step that branches on its batch, reads a value back, or uses a buffer that moves, gives other answers when replayed.
"""

from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from loramux.engine import backend
from loramux.engine.kernels.triton import TritonKernels
from loramux.engine.parallel.worker import run_worker
from loramux.engine.transfer import StagedInputs

_launch, _all_gather = InterpretedFunction.run, dist.all_gather


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    """As in a capture, Triton's kernels do not run while it records, unless `running`."""

    def __init__(self, running=False):
        super().__init__()
        self._running, self._steps, self.launches = running, [], Counter()

    def record(self, work):
        def launch(kernel, *args, **options):
            self._steps.append((lambda: _launch(kernel, *args, **options), []))
            self.launches[kernel.__name__] += 1
            if self._running:
                with _disable_current_modes():
                    self._steps[-1][0]()

        def all_gather(*args):
            self._steps.append((lambda: _all_gather(*args), []))

        with (
            mock.patch.object(InterpretedFunction, "run", launch),
            mock.patch.object(dist, "all_gather", all_gather),
            self,
        ):
            return work()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        assert name not in ("_local_scalar_dense", "item", "nonzero"), f"{name} would wait for the device"
        result = operation(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args, kwargs)}
        made = [tensor for tensor in tensors_in(result) if tensor.untyped_storage().data_ptr() not in given]
        if "empty" in name:  # A graph's memory holds whatever another graph left there.
            self._steps.append((lambda: result.fill_(torch.nan if result.is_floating_point() else 99), []))
        elif made or operation._schema.is_mutable:
            self._steps.append((lambda: operation(*args, **kwargs), made))
            self.launches[name] += 1
        return result

    def replay(self):
        for step, made in self._steps:
            for recorded, new in zip(made, tensors_in(step()), strict=False):
                recorded.copy_(new)


class RecordedGraphs:
    """While open, engines that start on the CPU's Triton back end capture their steps as on a GPU."""

    def __init__(self):
        self.recordings, self.replays = [], Counter()
        self._patch = mock.patch.object(backend, "_triton_kernels", self._kernels)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()

    def _kernels(self, settings, device, dtype):
        return TritonKernels(StagedInputs(device), settings.max_rank, 4, lambda: self._capture)

    def _capture(self, work):
        self.recordings.append(recording := Recording())
        output = recording.record(work)

        def replay():
            self.replays[recording] += 1
            recording.replay()
            return output

        return replay


def run_recording_worker(spec):
    with RecordedGraphs():
        run_worker(spec)
