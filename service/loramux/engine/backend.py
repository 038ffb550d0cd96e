"""Where a base computes, in what type, and with which kernels."""

import glob
import importlib.util
import os
import warnings
from dataclasses import dataclass

import torch

from loramux.engine.kernels.cpu import CpuKernels, library
from loramux.engine.kernels.twins import Kernels
from loramux.engine.parallel.group import ALONE, Group
from loramux.engine.transfer import Inputs, StagedInputs
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError

# Their activations pass 65,504. transformers clamps T5's, which changes its answers with no error.
_OVERFLOW_IN_FLOAT16 = ("t5", "mt5", "gemma", "recurrent_gemma", "vaultgemma")
_CARD_FILES = "/dev/nvidia[0-9]*"


@dataclass(frozen=True)
class Backend:
    dtype: torch.dtype
    kernels: Kernels
    group: Group = ALONE

    @property
    def inputs(self) -> Inputs:
        return self.kernels.inputs

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


def choose_backend(settings: EngineSettings, family: str, group: Group = ALONE) -> Backend:
    """`family` is the checkpoint's `model_type`."""
    device = choose_device(settings.device)
    capability = torch.cuda.get_device_capability() if device.type == "cuda" else None
    dtype = choose_dtype(settings.dtype, family, capability)
    return Backend(dtype, _choose_kernels(settings, device, dtype), group)


def choose_dtype(asked: str, family: str, capability: tuple[int, int] | None) -> torch.dtype:
    """`capability` is the card's, or None on a CPU."""
    overflows = family.startswith(_OVERFLOW_IN_FLOAT16)
    old_card = capability is not None and capability < (8, 0)
    if asked == "float16" and overflows:
        raise StartupError(f"A {family} model overflows in float16. Set `dtype` to bfloat16 or float32.")
    if asked == "bfloat16" and old_card:
        raise StartupError("This GPU is older than Ampere, and has no bfloat16. Set `dtype` to auto.")
    if asked != "auto":
        return getattr(torch, asked)
    if capability is None or (old_card and overflows):
        return torch.float32
    return torch.float16 if old_card else torch.bfloat16


def choose_device(asked: str) -> torch.device:
    if asked not in ("auto", "cpu", "cuda"):
        raise StartupError(f"`device` must be auto, cpu or cuda, not {asked!r}.")
    if asked == "cpu" or (asked == "auto" and not _has_card()):
        return torch.device("cpu")
    try:
        if torch.version.cuda is None:
            raise RuntimeError(f"torch {torch.__version__} is built without CUDA")
        device = torch.device("cuda", torch.cuda.current_device())
        torch.ones(1, device=device).add_(1).item()  # This fails if torch has no kernels for the card.
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise StartupError(
            f"The base is given a GPU, and cannot use it: {reason}. To run on the CPU instead, set `device` to cpu."
        ) from None
    return device


def _has_card() -> bool:
    """A card counts even if its driver is too old or cannot be found, so that those faults are reported."""
    if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.is_available() or bool(glob.glob(_CARD_FILES))


def _choose_kernels(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> Kernels:
    name, on_gpu = settings.kernels, device.type == "cuda"
    if name == "torch":
        return Kernels(StagedInputs(device) if on_gpu else Inputs(device))
    if name == "triton" or on_gpu:
        return _triton_kernels(settings, device, dtype)
    builds = library.available() if dtype is torch.float32 else {}
    if name == "auto":
        return CpuKernels(Inputs(device), next(iter(builds.values()))) if builds else Kernels(Inputs(device))
    if name not in builds:
        raise StartupError(
            f"The {name} kernels are not built, or this processor cannot run them, or `dtype` is not float32."
        )
    return CpuKernels(Inputs(device), builds[name])


def _triton_kernels(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> Kernels:
    if importlib.util.find_spec("triton") is None:
        raise StartupError(
            "The triton kernels need the package triton. Install it, or set `kernels` to torch."
        )
    import triton

    from loramux.engine.kernels.triton import TritonKernels, graphs

    if device.type == "cuda":
        capture = graphs.CudaCapture if settings.cuda_graphs else None
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        return TritonKernels(StagedInputs(device), settings.max_rank, multiprocessors, capture)
    if not triton.knobs.runtime.interpret or dtype is torch.bfloat16:
        raise StartupError("On a CPU, the triton kernels need TRITON_INTERPRET=1, and float32 or float16.")
    return TritonKernels(StagedInputs(device), settings.max_rank, 1, None)
