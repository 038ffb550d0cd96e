"""Bindings to the C kernels beside this file. They read raw memory and check nothing."""

import ctypes
import functools
import importlib.util
import logging
import struct
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np
import torch  # Loaded first, so that the kernels share its OpenMP threads.

logger = logging.getLogger(__name__)

_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl", "avx512_vnni")
# Best first, with the processor features that each build needs.
_BUILDS = {
    "amx": (*_AVX512, "amx_tile", "amx_int8"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma3"),
}
_LETTERS: dict[str, Any] = {"p": c_void_p, "i": c_int64}


class KernelLibrary:
    def __init__(self, name: str, path: str) -> None:
        library = ctypes.CDLL(path)

        def bind(function: str, arguments: str) -> Any:
            getattr(library, function).argtypes = [_LETTERS[letter] for letter in arguments]
            return getattr(library, function)

        self.name = name
        self.panel_columns = c_int64.in_dll(library, "panel_columns").value
        self.run_inputs = c_int64.in_dll(library, "run_inputs").value
        self.run_limit = c_int64.in_dll(library, "run_limit").value
        self.linear = bind("linear", "pppi")
        self.float_linear = bind("float_linear", "ppppiiii")
        self.add_terms = bind("add_terms", "pippiii")
        self.normalize = bind("normalize", "ppipppi")
        self.attend = bind("attend", "ppppp")
        self.run_blocks = bind("run_blocks", "ppp")
        self.store_sources = bind("store_sources", "ppp")
        self.run_encoder = bind("run_encoder", "pp")


class Callback:
    """A C function `int (float *, int64_t count)` that calls `action` on those floats, and returns 1 if that raises."""

    def __init__(self, action: Callable[[torch.Tensor], None]) -> None:
        def call(floats: Any, count: int) -> int:
            try:
                action(torch.from_numpy(np.ctypeslib.as_array(floats, (count,))))
            except Exception:
                logger.exception("A kernel's callback failed.")
                return 1
            return 0

        self._function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), c_int64)(call)
        self.address = ctypes.cast(self._function, c_void_p).value or 0


class Struct:
    """A C struct of 64-bit integers, doubles and pointers. It keeps alive what it points to."""

    def __init__(self, *fields: "int | float | torch.Tensor | np.ndarray | Struct | Callback | None") -> None:
        self._fields = fields
        layout = "".join("d" if isinstance(field, float) else "q" for field in fields)
        words = [field if isinstance(field, int | float) else address_of(field) for field in fields]
        self._memory = (c_int64 * len(words)).from_buffer_copy(struct.pack(layout, *words))
        self.address = ctypes.addressof(self._memory)


def address_of(memory: torch.Tensor | np.ndarray | Struct | Callback | None) -> int:
    if isinstance(memory, torch.Tensor):
        assert memory.is_contiguous()
        return memory.data_ptr()
    if isinstance(memory, np.ndarray):
        assert memory.flags.c_contiguous
        return memory.ctypes.data
    return memory.address if memory else 0


def check(status: int) -> None:
    if status:
        raise MemoryError


@functools.cache
def available() -> dict[str, KernelLibrary]:
    """The builds that are installed and that this processor runs, best first."""
    features = torch.cpu.get_capabilities()
    found = {}
    for name, needs in _BUILDS.items():
        spec = importlib.util.find_spec(f"{__package__}._{name}")
        if spec and spec.origin and all(features.get(feature) for feature in needs):
            if name == "amx" and not ctypes.CDLL(spec.origin).request_tiles():
                continue
            found[name] = KernelLibrary(name, spec.origin)
    return found
