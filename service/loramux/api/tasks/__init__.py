"""Each task's wire types. A module here that defines `TASK` gets its route, its schema and its RPC."""

import importlib
import pkgutil

from loramux.api.tasks.base import WireTask


def find_tasks() -> list[WireTask]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return [module.TASK for module in modules if hasattr(module, "TASK")]
