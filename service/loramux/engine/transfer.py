"""Copies between the host and the device. A step makes one each way, and waits for neither."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from loramux.engine.lora.table import FlatAdapter

STAGING_BYTES = 32 << 20
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned.


class Inputs:
    """Gives a step's arrays to kernels that read host memory: as they are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def begin(self) -> None:
        """Starts a step. The last one's tensors must not be used again."""

    def add(self, array: np.ndarray) -> Tensor:
        """The tensor holds the array's values once `send` has been called."""
        return torch.from_numpy(array)

    def send(self) -> None:
        pass

    def integers(self, values: npt.ArrayLike) -> Tensor:
        """For values that cannot be known before the step runs. On a GPU, each call is a copy of its own."""
        tensor = self.add(np.ascontiguousarray(values, dtype=np.int64))
        self.send()
        return tensor


class StagedInputs(Inputs):
    """Lays a step's arrays end to end in one buffer on the device, and fills it with one copy.

    Steps that add arrays of the same sizes get the same addresses, which is what a CUDA graph needs.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffer = torch.zeros(STAGING_BYTES, dtype=torch.uint8, device=device)
        self._view = functools.lru_cache(1024)(
            functools.partial(_view, self._buffer)
        )  # Steps repeat their sizes.
        self.begin()

    def begin(self) -> None:
        self._sent = self._end = 0
        self._arrays: list[tuple[int, np.ndarray]] = []

    def add(self, array: np.ndarray) -> Tensor:
        start, stop = self._end, self._end + array.nbytes
        if stop > STAGING_BYTES:
            return torch.from_numpy(array).to(self.device)
        self._arrays.append((start - self._sent, array))
        self._end = -(-stop // _ALIGNMENT) * _ALIGNMENT
        return self._view(start, stop, array.dtype, array.shape)

    def send(self) -> None:
        # torch does not reuse pinned memory until the copy from it has run.
        host = torch.empty(self._end - self._sent, dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        memory = host.numpy()
        for start, array in self._arrays:
            memory[start : start + array.nbytes] = array.ravel().view(np.uint8)
        self._buffer[self._sent : self._end].copy_(host, non_blocking=True)
        self._sent, self._arrays = self._end, []


class TokenIds:
    """Ids among a step's inputs, some of which only the device knows: see `Batch.token_ids`."""

    def __init__(self, ids: np.ndarray, inputs: Inputs) -> None:
        unseen = np.flatnonzero(ids < 0)
        self._ids = inputs.add(ids.copy() if len(unseen) else ids)
        self._unseen = (inputs.add(unseen), inputs.add(~ids.ravel()[unseen])) if len(unseen) else None

    def resolve(self, previous: Tensor) -> Tensor:
        """`previous` has the tokens that the last step sampled."""
        if self._unseen:
            places, sources = self._unseen
            self._ids.view(-1).index_copy_(0, places, previous.index_select(0, sources).long())
        return self._ids


class Download:
    """A step's results on their way to the host, as float32. Token ids are exact in that, up to 16 million."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        flat = [tensor.flatten().float() for tensor in tensors] or [torch.empty(0)]
        self._host = (flat[0] if len(flat) == 1 else torch.cat(flat)).to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> list[np.ndarray]:
        if self._arrived:
            self._arrived.synchronize()
        flat, arrays = self._host.numpy(), []
        for shape in self._shapes:
            arrays.append(flat[: shape.numel()].reshape(shape))
            flat = flat[shape.numel() :]
        return arrays


class SideStream:
    """For loader threads, so that their work on a GPU neither waits for a step nor delays one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.copies = self._stream is not None  # whether the device's memory is apart from the host's

    def current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def upload(self, adapter: FlatAdapter) -> FlatAdapter:
        """Returns once the copy is whole. Its memory can be reused as soon as it is dropped, so steps hold it."""
        with self.current():
            return FlatAdapter(adapter.spec, adapter.buffer.to(self._device))


def _view(buffer: Tensor, start: int, stop: int, dtype: np.dtype, shape: tuple[int, ...]) -> Tensor:
    return buffer[start:stop].view(torch.from_numpy(np.empty(0, dtype)).dtype).view(shape)
