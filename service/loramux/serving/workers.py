"""A split base's other workers, as actors in its replica's placement group."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from loramux import logs

if TYPE_CHECKING:
    from loramux.engine.parallel.channels import WorkerSpec


class EngineWorker:
    def run(self, spec: "WorkerSpec", log_level: str) -> None:
        from loramux.engine.parallel.worker import run_worker  # Gateways import this module, and not torch.

        logs.configure(log_level)
        run_worker(spec)


def start_worker(group: PlacementGroup | None, log_level: str, spec: "WorkerSpec") -> Callable[[], None]:
    """The replica has the first bundle, and each other worker that of its rank."""
    assert group is not None
    bundle = dict(group.bundle_specs[spec.rank])
    options = {
        "num_cpus": bundle.pop("CPU", 0),
        "num_gpus": bundle.pop("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, spec.rank),
    }
    actor: Any = ray.remote(EngineWorker).options(**options).remote()

    def until_ended() -> None:
        with contextlib.suppress(RayError):
            ray.get(actor.run.remote(spec, log_level))

    return until_ended
