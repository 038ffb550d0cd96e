"""Where a base computes, and with what."""

import inspect
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.attention import varlen

from loramux.engine import kernels
from loramux.engine.kernels import Kernels
from loramux.errors import StartupError


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels | None = None  # only with float32 on the CPU
    varlen: bool = False  # torch's variable-length, paged attention kernel
    stacks: bool = False  # copying several adapters' layers together costs less than an operation for each

    def integers(self, values: npt.ArrayLike) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, dtype=np.int64)).to(
            self.device, non_blocking=True
        )


def choose_backend(device: str, build: str = "auto") -> Backend:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        builds = kernels.available()
        if build not in ("auto", "torch", *builds):
            raise StartupError(f"The {build} kernels are not built, or this processor cannot run them.")
        best = next(iter(builds.values()), None)
        return Backend(torch.device("cpu"), torch.float32, best if build == "auto" else builds.get(build))
    if device != "cuda":
        raise StartupError(f"`device` must be auto, cpu or cuda, not {device!r}.")
    if not torch.cuda.is_available():
        raise StartupError("`device` is cuda, but torch finds no GPU. Check the driver and torch's build.")
    ampere = torch.cuda.get_device_capability() >= (8, 0)
    dtype = torch.bfloat16 if ampere else torch.float16
    gpu = torch.device("cuda", torch.cuda.current_device())
    paged = "block_table" in inspect.signature(varlen.varlen_attn).parameters  # not in torch 2.11
    return Backend(gpu, dtype, varlen=ampere and paged and build != "torch", stacks=True)
