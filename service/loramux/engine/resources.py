"""How much memory and how many cores there are, and in what form a base's weights fit."""

import os
from pathlib import Path

import psutil
import torch
from torch import nn

from loramux.engine.backend import Backend
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError

GIB = 1 << 30
_BYTES_PER_WEIGHT = {"int8": 1.1, "nf4": 0.52}
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores, within the process's affinity and a container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
    except (OSError, ValueError):  # No cgroup v2, or a quota of "max"
        return cores
    return max(1, min(cores, quota // period))


def worker_threads(settings: EngineSettings) -> int:
    return settings.threads or max(usable_cores() // settings.tensor_parallel, 1)


def compute_with(threads: int) -> None:
    """Sets the calling thread's count. torch overwrites it on a thread's first use, so that is triggered first."""
    torch.get_num_threads()
    torch.set_num_threads(threads)


def free_bytes(settings: EngineSettings, backend: Backend) -> int:
    if backend.on_gpu:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(backend.device)
        return min(
            free, int(total * settings.gpu_memory_fraction) - torch.cuda.memory_reserved(backend.device)
        )
    return free_host_bytes()


def free_host_bytes() -> int:
    return min(psutil.virtual_memory().available, _container_room())


def _container_room() -> int:
    """What a container's limit leaves. Cached files do not count: the kernel drops them when it must."""
    try:
        counts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(counts["anon"]) - int(counts["shmem"])
    except (OSError, KeyError, ValueError):  # No cgroup v2, or a limit of "max"
        return 1 << 62


def choose_quantization(
    settings: EngineSettings, stored: str | None, empty: nn.Module, decodes: bool, backend: Backend
) -> str:
    """`empty` is the model on the meta device, and `stored` the checkpoint's own quantization.

    `decodes` says whether its steps have few rows, and so are bound by reading the weights.
    """
    tables = sum(module.weight.numel() for module in empty.modules() if isinstance(module, nn.Embedding))
    others = (sum(parameter.numel() for parameter in empty.parameters()) - tables) / _cards(backend)
    float_bytes = backend.dtype.itemsize
    each = _BYTES_PER_WEIGHT | {"none": float_bytes}
    sizes = {form: tables * float_bytes + others * nbytes for form, nbytes in each.items()}

    quantization: str = settings.quantization
    if quantization == "auto" and backend.on_gpu and not stored:
        card = torch.cuda.get_device_properties(backend.device)
        # Before Ampere, Triton uses no tensor cores.
        int8_is_faster = decodes and backend.kernels.name == "triton" and card.major >= 8
        quantization = best_on_gpu(sizes, card.total_memory * settings.gpu_memory_fraction, int8_is_faster)
    elif quantization == "auto":
        quantization = stored or "int8"
    _require_room(settings, quantization, sizes[quantization], backend)
    return quantization


def keep_quantization(settings: EngineSettings, stored: str, files: list[Path], backend: Backend) -> str:
    """For a compressed-tensors, GPTQ or AWQ checkpoint, which takes about as much memory as its files."""
    if settings.quantization != "auto":
        raise StartupError(
            f"{settings.model} is already quantized with {stored}, so it cannot be served as "
            f"`quantization: {settings.quantization}`. Set this base's `quantization` to auto."
        )
    _require_room(settings, stored, sum(file.stat().st_size for file in files) / _cards(backend), backend)
    return stored


def _cards(backend: Backend) -> int:
    """How many memories the layers are split among. Workers on a CPU share one."""
    return backend.group.size if backend.on_gpu else 1


def _require_room(settings: EngineSettings, quantization: str, needed: float, backend: Backend) -> None:
    if needed > (free := free_bytes(settings, backend)):
        advice = "Choose a smaller model"
        advice += ", or quantization nf4" if quantization in ("none", "int8") else ""
        advice += ", or more cards with `tensor_parallel`" if backend.on_gpu else ""
        raise StartupError(
            f"Too little memory for {settings.model}: as {quantization} it needs {needed / GIB:.1f} GiB, and "
            f"{max(free, 0) / GIB:.1f} GiB is free on {backend.device.type}. {advice}."
        )


def best_on_gpu(sizes: dict[str, float], share: float, int8_is_faster: bool) -> str:
    """By the bytes of each form and of the base's share of the card, so that equal replicas make the same choice.

    8-bit weights halve what a decode step reads. They only add work to other steps, and to a small model's.
    """
    if sizes["none"] <= share / 2 and not (int8_is_faster and sizes["none"] > GIB):
        return "none"
    return "int8" if sizes["int8"] <= share * 0.9 else "nf4"
