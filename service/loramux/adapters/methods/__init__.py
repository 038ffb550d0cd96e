"""One module for each PEFT method, named after its `peft_type` in lower case. Adding the file adds the method.

A module has `SETTINGS`, the keys of adapter_config.json that it honours or knows to be harmless, and
`read(draft)`, which takes its tensors from the draft and turns them into overrides, a prompt or a prefix.
"""

import importlib
import pkgutil
from types import ModuleType

from loramux.errors import InvalidAdapter


def find(peft_type: str) -> ModuleType:
    served = [module.name for module in pkgutil.iter_modules(__path__)]
    if peft_type.lower() not in served:
        raise InvalidAdapter(
            f"The method {peft_type[:80]!r} is not served. These are: {', '.join(served).upper()}."
        )
    return importlib.import_module(f"{__name__}.{peft_type.lower()}")
