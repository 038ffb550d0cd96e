"""Calls between gateway and engine replicas.

Serve places, scales, checks and replaces replicas, and its handles find them. But a handle cannot address one
replica, and a call through it costs several times a plain actor call. So envelopes and events go straight
from actor to actor, through the `__ray_call__` method that Ray gives every actor.
"""

import asyncio
import contextlib
import logging
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from loramux.errors import LoramuxError
from loramux.gateway.messages import SILENCE_SECONDS, Check, Peer, PeerLost
from loramux.store.releases import Candidate

log = logging.getLogger(__name__)

_BROADCAST_SECONDS = 5.0

# What this process offers to its peers, and the loop it must be called on. A replica has a process to itself.
_exposed: tuple[Any, asyncio.AbstractEventLoop] | None = None


def _invoke(_actor: Any, method: str, *arguments: Any) -> Any:
    """Runs on Ray's thread, and blocks until the event loop has run the method. Callers batch more meanwhile."""
    assert _exposed is not None
    target, loop = _exposed
    reply: Future[Any] = Future()

    def run() -> None:
        try:
            reply.set_result(getattr(target, method)(*arguments))
        except Exception as error:
            log.exception("peer_call_failed", extra={"method": method})
            reply.set_exception(error)

    loop.call_soon_threadsafe(run)
    return reply.result(SILENCE_SECONDS)


@dataclass(frozen=True)
class ReplicaPeer:
    actor: ActorHandle

    @classmethod
    def current(cls) -> "ReplicaPeer":
        return cls(ray.get_runtime_context().current_actor)

    def expose(self, target: Any) -> None:
        """For the process's own peer: from now on, calls reach `target`, on this loop."""
        global _exposed
        _exposed = (target, asyncio.get_running_loop())

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await self.actor.__ray_call__.remote(_invoke, method, *arguments)
        except RayError as error:
            raise PeerLost from error


class ServeFleet:
    def __init__(self) -> None:
        self.handle: DeploymentHandle | None = None  # None until the base's deployment exists
        self.idle = self.failed = False
        self._broadcasts: set[asyncio.Task[None]] = set()

    def connect(self, gateway_id: str, gateway: Peer, sessions: Collection[str]) -> None:
        # Replicas answer by greeting, not through the broadcast, so a frozen replica does not delay the others.
        task = asyncio.create_task(self._broadcast(gateway_id, gateway, sessions))
        self._broadcasts.add(task)
        task.add_done_callback(self._broadcasts.discard)

    async def wake(self) -> None:
        """Serve starts a replica for a call that waits in a handle."""
        with contextlib.suppress(PeerLost):
            await self._call("wake")

    async def admit(self, check: Check) -> Candidate:
        verdict = await self._call("admit", check)
        if isinstance(verdict, LoramuxError):
            raise verdict
        return verdict

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self.handle is None:
            raise PeerLost
        response = getattr(self.handle, method).remote(*arguments)
        try:
            return await response
        except (RayError, RayServeException) as error:
            raise PeerLost from error
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def _broadcast(self, *arguments: Any) -> None:
        if self.handle is None:
            return
        with contextlib.suppress(RayError, RayServeException, TimeoutError):  # There is no replica just now.
            response = self.handle.broadcast("connect", *arguments)
            await response.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True)
