"""The Serve applications of `loramux serve`: one for the gateway, and one for each base, so that each changes alone."""

from collections.abc import Mapping
from typing import NamedTuple

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from loramux.app import cluster_gpus, engine_application, gateway_application
from loramux.config import BaseConfig, Config
from loramux.engine_settings import EngineSettings
from loramux.errors import StartupError
from loramux.serving.discovery import base_application
from loramux.serving.scaling import check_schedulable, gpu_shares, reservation

_APPLICATION = "loramux"


class Plan(NamedTuple):
    """A base is restarted when this changes."""

    base: BaseConfig
    settings: EngineSettings
    gpu_share: float


class LocalApplications:
    def __init__(self, engine: str, variables: Mapping[str, str]) -> None:
        self._engine, self._variables = engine, variables
        self._deployed: dict[str, Plan] = {}
        self._wanted: dict[str, Plan] = {}
        self._changing: set[str] = set()  # applications
        self.gateway: DeploymentHandle | None = None

    def plan(self, config: Config) -> dict[str, Plan]:
        """Raises unless this machine has room. A base that has not changed keeps its share of a GPU."""
        kept = {
            name: plan.base.model_copy(update={"gpus": plan.gpu_share})
            for name, plan in self._deployed.items()
            if plan.base == config.bases.get(name)
        }
        shares = gpu_shares(config.model_copy(update={"bases": config.bases | kept}), cluster_gpus())
        check_schedulable(config, shares, ray.cluster_resources())
        return {
            name: Plan(base, config.engine_settings(name), shares[name])
            for name, base in config.bases.items()
        }

    def apply(self, config: Config, plans: dict[str, Plan]) -> None:
        """Does not wait. A base that is to go stays until the others have loaded, unless they may need its room."""
        self._wanted = plans
        self._remove(only_reserving=True)
        changed = {name: plan for name, plan in plans.items() if plan != self._deployed.get(name)}
        targets = [
            serve.RunTarget(
                engine_application(config, name, plan.gpu_share, self._engine, self._variables),
                base_application(_APPLICATION, name),
                route_prefix=None,
            )
            for name, plan in changed.items()
        ]
        if self.gateway is None:
            gateway = gateway_application(config, [], self._variables, share_ports=False)
            targets.append(serve.RunTarget(gateway, _APPLICATION, route_prefix=None))
        if targets:
            handles = serve.run_many(targets, wait_for_applications_running=False)
            self.gateway = self.gateway or handles[-1]
        self._deployed |= changed
        self._changing |= {target.name for target in targets}
        self._changing -= {
            base_application(_APPLICATION, name) for name in self._deployed.keys() - plans.keys()
        }

    def restore(self, config: Config, plans: dict[str, Plan]) -> None:
        """Goes back to what ran before a change that failed."""
        self._wanted = plans
        self._remove(only_reserving=False)
        self.apply(config, plans)

    def has_settled(self) -> bool:
        """Whether all that was applied is running. Raises if something could not start."""
        applications = serve.status().applications
        statuses = [applications[name] for name in self._changing]
        deployments = [item for status in statuses for item in status.deployments.items()]
        if any(status.status == "DEPLOY_FAILED" for status in statuses):
            failed = ", ".join(name for name, each in deployments if each.status == "DEPLOY_FAILED")
            raise StartupError(
                f"{failed or 'A replica'} could not start. "
                "If no earlier line says why, the machine may be out of memory."
            )
        if any(status.status != "RUNNING" for status in statuses):
            return False
        self._changing.clear()
        self._remove(only_reserving=False)
        return True

    def _remove(self, only_reserving: bool) -> None:
        for name, plan in list(self._deployed.items()):
            if name not in self._wanted and (reservation(plan.base, plan.gpu_share) or not only_reserving):
                serve.delete(base_application(_APPLICATION, name))
                self._changing.discard(base_application(_APPLICATION, name))
                del self._deployed[name]
