"""The collectives of a base's workers, on torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor


class WorkerLost(Exception):
    """The workers are out of step, and the engine cannot go on."""


@dataclass(frozen=True)
class Group:
    """Every worker must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None

    def all_reduce(self, x: Tensor) -> None:
        """Replaces a contiguous x by the sum of every worker's."""
        if x.is_cuda:
            dist.all_reduce(x)
        else:  # gloo's order of addition depends on a number's place in x, so a row would depend on its batch.
            x.copy_(functools.reduce(Tensor.add_, self._gather(x)))

    def all_gather(self, x: Tensor) -> Tensor:
        """Every worker's columns, side by side."""
        return torch.cat(self._gather(x.contiguous()), dim=-1)

    def leaders(self, values: Tensor, count: int) -> Tensor:
        """The first `count` of the leader's values, as float32."""
        shared = torch.empty(count, device=self.device) if self.rank else values[:count].float().contiguous()
        dist.broadcast(shared, 0)
        return shared

    def least(self, number: int) -> int:
        if self.size == 1:
            return number
        return int(self.all_gather(torch.tensor([number], device=self.device)).min())

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return parts


ALONE = Group()


def join_group(folder: Path, rank: int, size: int, device: torch.device) -> Group:
    """Blocks until all have joined. They meet in a file, and listen on loopback only."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    store = dist.FileStore(str(folder / "store"), size)
    if device.type == "cuda":
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return Group(rank, size, device)


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
