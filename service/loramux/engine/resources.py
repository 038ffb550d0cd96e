"""How much memory and how many cores there are, and how a base's share is spent."""

import os
from pathlib import Path

import psutil
import torch
from torch import nn

from loramux.engine.layers.backend import Backend
from loramux.engine.settings import EngineSettings
from loramux.errors import StartupError

_GIB = 1 << 30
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


def free_bytes(settings: EngineSettings, backend: Backend) -> int:
    if backend.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(backend.device)
        return min(
            free, int(total * settings.gpu_memory_fraction) - torch.cuda.memory_reserved(backend.device)
        )
    return min(psutil.virtual_memory().available, _container_room())


def _container_room() -> int:
    """What a container's limit leaves. Cached files do not count: the kernel drops them when it must."""
    try:
        counts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(counts["anon"]) - int(counts["shmem"])
    except (OSError, KeyError, ValueError):  # No cgroup v2, or a limit of "max"
        return 1 << 62


def check_room_for_weights(
    settings: EngineSettings, quantization: str, empty: nn.Module, backend: Backend
) -> None:
    """`empty` is the model on the meta device."""
    tables = sum(module.weight.numel() for module in empty.modules() if isinstance(module, nn.Embedding))
    others = sum(parameter.numel() for parameter in empty.parameters()) - tables
    float_bytes = backend.dtype.itemsize
    needed = tables * float_bytes + others * _BYTES_PER_WEIGHT.get(quantization, float_bytes)
    free = free_bytes(settings, backend)
    if needed > free:
        advice = "Choose a smaller model" + ("" if quantization == "nf4" else ", or quantization nf4")
        raise StartupError(
            f"Too little memory for {settings.model}: as {quantization} it needs {needed / _GIB:.1f} GiB, and "
            f"{max(free, 0) / _GIB:.1f} GiB is free on {backend.device.type}. {advice}."
        )


def adapter_cache_bytes(settings: EngineSettings, backend: Backend) -> int:
    return min(settings.adapter_cache_bytes, free_bytes(settings, backend) // 4)


def kv_pool_tokens(settings: EngineSettings, backend: Backend, token_bytes: int, window: int) -> int:
    """Called once the weights are loaded."""
    free = free_bytes(settings, backend)
    pool = settings.kv_cache_bytes
    if pool is None and backend.device.type == "cuda":
        # A step may hold a second copy of its adapters, and a fifth of the rest is left for activations.
        pool = (free - 2 * adapter_cache_bytes(settings, backend)) * 4 // 5
    elif pool is None:
        pool = min(free // 4, max(2 * _GIB, window * token_bytes))  # Other bases and programs share the host.
    elif pool > free:
        raise StartupError(
            f"Too little memory: `kv_cache_bytes` is {pool / _GIB:.1f} GiB, and {free / _GIB:.1f} GiB is free."
        )
    return min(pool // token_bytes, window * settings.max_sequences)
