"""Bindings to the C kernels beside this file. Each has a twin in torch operations, used where they can't run.

One call does what takes torch a dozen, and on small batches the calls are most of the cost. The kernels read
raw float32 memory on the CPU and check nothing, so only `engine/layers` calls them.
"""

import ctypes
import functools
import importlib.util
from ctypes import c_float, c_int64, c_void_p

import torch  # Loaded first, so that the kernels share its OpenMP threads.

_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl", "avx512_vnni")
# Best first, with the processor features that each build needs.
_BUILDS = {
    "amx": (*_AVX512, "amx_tile", "amx_int8"),
    "avx512": _AVX512,
    "avx2": ("avx2", "fma3"),
}


class Kernels:
    def __init__(self, name: str, path: str) -> None:
        library = ctypes.CDLL(path)
        self.name = name
        self.panel_columns = c_int64.in_dll(library, "panel_columns").value
        self.run_inputs = c_int64.in_dll(library, "run_inputs").value
        self.run_limit = c_int64.in_dll(library, "run_limit").value
        self.linear = library.linear
        self.linear.argtypes = [*[c_void_p] * 3, c_int64]
        self.add_low_rank = library.add_low_rank
        self.add_low_rank.argtypes = [c_void_p, c_int64, c_void_p, c_void_p, *[c_int64] * 3]
        self.attend = library.attend
        self.attend.argtypes = [*[c_void_p] * 5, *[c_int64] * 6, c_float]
        self.rms_norm = library.rms_norm
        self.rms_norm.argtypes = [*[c_void_p] * 3, c_int64, c_int64, c_float]
        self.run_decoder = library.run_decoder
        self.run_decoder.argtypes = [c_void_p, c_int64, c_void_p, c_void_p, c_float, c_float]
        self.run_encoder = library.run_encoder
        self.run_encoder.argtypes = [c_void_p, c_int64, c_void_p, c_float]


class Struct:
    """A C struct of 64-bit integers and pointers. It keeps alive the tensors that it points to."""

    def __init__(self, *fields: int | torch.Tensor) -> None:
        self._fields = [field if isinstance(field, int) else field.contiguous() for field in fields]
        words = [field if isinstance(field, int) else field.data_ptr() for field in self._fields]
        self._memory = (c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self._memory)


@functools.cache
def available() -> dict[str, Kernels]:
    """The builds that are installed and that this processor runs, best first."""
    features = torch.cpu.get_capabilities()
    found = {}
    for name, needs in _BUILDS.items():
        spec = importlib.util.find_spec(f"{__name__}._{name}")
        if spec and spec.origin and all(features.get(feature) for feature in needs):
            if name == "amx" and not ctypes.CDLL(spec.origin).request_tiles():
                continue
            found[name] = Kernels(name, spec.origin)
    return found
