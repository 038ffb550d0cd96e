"""The task that a request means when it names only a model."""

from loramux.errors import InvalidInput, Unavailable
from loramux.gateway.types import ModelDescription

# Many models serve these beside the task that they were trained for.
_SIDE_TASKS = {"attention", "next-sentence-prediction", "zero-shot-classification"}


def obvious_task(model: ModelDescription, advice: str) -> str:
    """`advice` says how to name a task."""
    if model.kind == "base" and model.info is None:
        raise Unavailable(f"`{model.id}` is still loading. Try again shortly.")
    tasks = [task for task in model.tasks if task not in _SIDE_TASKS]
    for general in ("feature-extraction", "text-generation"):
        tasks = [task for task in tasks if task != general] or tasks
    if len(tasks) != 1:
        raise InvalidInput(
            f"`{model.id}` has no one obvious task: it serves {', '.join(model.tasks)}. {advice}"
        )
    return tasks[0]
