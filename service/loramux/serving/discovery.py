"""Finds a gateway's bases in Serve's status, so that bases come and go while the gateway runs.

A gateway in the application `loramux` serves that application's deployments `engine-NAME`, and the applications
`loramux.NAME`. Serve restarts all of an application when its arguments change, so a base that has one of its own can
change alone.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import DeploymentStatusOverview, ReplicaState

from loramux.serving.peers import ServeFleet

log = logging.getLogger(__name__)

_ENGINE = "engine-"
_LOOK_SECONDS = 2.0


def engine_deployment(base: str) -> str:
    return f"{_ENGINE}{base}"


def base_application(gateways_application: str, base: str) -> str:
    return f"{gateways_application}.{base}"


class Discovery:
    def __init__(self, application: str) -> None:
        self._application = application
        self._fleets: dict[tuple[str, str], ServeFleet] = {}  # by application and base

    async def follow(self, on_found: Callable[[Mapping[str, ServeFleet]], None]) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                on_found(await asyncio.to_thread(self.find))
            except (RayError, RayServeException):  # The bases that are known go on serving.
                log.warning("serve_status_unread")

    def find(self) -> dict[str, ServeFleet]:
        """Blocks. A base keeps its fleet from one call to the next."""
        fleets = {}
        for (application, base), status in self._statuses().items():
            fleet = fleets[application, base] = self._fleets.get((application, base)) or ServeFleet()
            if status is not None:
                fleet.handle = fleet.handle or serve.get_deployment_handle(
                    engine_deployment(base), application
                )
                running = status.replica_states.get(ReplicaState.RUNNING)
                fleet.idle = not running and status.status in ("HEALTHY", "UPSCALING", "DOWNSCALING")
                fleet.failed = not running and status.status in ("UNHEALTHY", "DEPLOY_FAILED")
        self._fleets = fleets
        return {base: fleet for (_, base), fleet in fleets.items()}

    def _statuses(self) -> dict[tuple[str, str], DeploymentStatusOverview | None]:
        """None for a base whose application is still being built."""
        found: dict[tuple[str, str], DeploymentStatusOverview | None] = {}
        prefix = base_application(self._application, "")
        for name, application in serve.status().applications.items():
            if name == self._application or (name.startswith(prefix) and application.status != "DELETING"):
                for deployment, status in application.deployments.items():
                    if deployment.startswith(_ENGINE):
                        found[name, deployment.removeprefix(_ENGINE)] = status
                if name != self._application and not application.deployments:
                    found[name, name.removeprefix(prefix)] = None
        return found
