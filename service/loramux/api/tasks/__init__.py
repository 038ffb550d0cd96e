"""Each task's JSON and protobuf forms. A task that is listed here gets its route, its schema and its RPC."""

from loramux.api.tasks import generative, single_pass

TASKS = {task.name: task for task in (*single_pass.TASKS, *generative.TASKS)}
