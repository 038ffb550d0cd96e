"""One module for each task, named after it. Adding the file adds the task.

A module has `serves(model) -> bool` and `plan(item, parameters, model) -> Plan`: text to token sequences, and
what the engine reads from them to an answer. With `QUICK = True`, short inputs skip the worker threads.
With `NEEDS_NO_HEAD = True`, it is listed after the tasks that a model was trained for.
With `UNLISTED = True`, it has routes of its own and is not among a model's tasks.
"""

import functools
import importlib
import pkgutil
from types import ModuleType

from loramux.tasks.work import TaskModel


@functools.cache
def registry() -> dict[str, ModuleType]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return {m.__name__.rpartition(".")[2].replace("_", "-"): m for m in modules if hasattr(m, "serves")}


def served_by(model: TaskModel) -> tuple[str, ...]:
    served = [
        name for name, task in registry().items() if task.serves(model) and not hasattr(task, "UNLISTED")
    ]
    return tuple(sorted(served, key=lambda name: hasattr(registry()[name], "NEEDS_NO_HEAD")))
