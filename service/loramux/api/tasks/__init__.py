"""Each task's JSON and protobuf forms. A task that is listed here gets its route, its schema and its RPC."""

from loramux.api.tasks import generative, single_pass
from loramux.api.tasks.base import WireTask


def find_tasks() -> list[WireTask]:
    return [*single_pass.TASKS, *generative.TASKS]
